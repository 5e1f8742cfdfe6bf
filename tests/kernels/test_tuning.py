"""First contact with a GPU, with planted faults and a planted clock. Without a GPU, the interpreter stands in."""

import pytest
import torch
from torch.testing import assert_close

import rffm_kernels as ops
from rffm_kernels import backends
from rffm_kernels.equivalence import disagreements, tensors_in
from rffm_kernels.table import OPS, Draw
from tests.support import device_of, ragged_batch, toy_step

triton = pytest.importorskip("triton")

from rffm_kernels import tuning  # noqa: E402
from rffm_kernels.triton import mlp_block, swiglu, tiles  # noqa: E402

DEVICE = device_of("triton")


def new_process():
    for cached in backends.choose_backend, backends.say_once:
        cached.cache_clear()
    backends.verdicts.clear()
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    """Seconds for each variant. All others take one."""
    seconds = {}
    monkeypatch.setitem(backends.KERNEL_BACKENDS, "cpu", "triton")
    monkeypatch.setattr(backends, "TUNED_DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(backends, "FEWEST_ELEMENTS", {})  # a GPU has none
    monkeypatch.setattr(tuning, "fingerprint", lambda: str(tmp_path))  # a cache of its own
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "CHECKED_LENGTHS", [9, 1])
    monkeypatch.setattr(tuning.Trial, "_seconds", lambda self, variant: seconds.get(variant, 1.0))
    new_process()
    yield seconds
    new_process()


class Planted:
    """A kernel that launches as the real one does, and then commits a fault."""

    def __init__(self, kernel, fault):
        self.kernel, self.fault, self.launches = kernel, fault, 0

    def __getitem__(self, grid):
        def launch(*args, **options):
            self.launches += 1
            self.kernel[grid](*args, **options)
            self.fault(args, options)

        return launch


def plant(monkeypatch, module, name, fault):
    monkeypatch.setattr(module, name, planted := Planted(getattr(module, name), fault))
    return planted


def wrong_gradient(args, options):
    args[3].mul_(1.001)


def no_compile(args, options):
    raise triton.CompilationError(None, None, "no such instruction")


def right(name, backend="auto", dtype=torch.float32, case="odd"):
    op = OPS[name]
    return not disagreements(op, op.arguments(Draw(dtype, DEVICE), *op.cases[case]), backend, dtype)


def chosen(name):
    (variant,) = {
        verdict.variant
        for (op, backend, *_), verdict in backends.verdicts.items()
        if op == name and backend != "reference"
    }
    return variant


def test_a_sound_kernel_is_checked_once_and_then_remembered(monkeypatch, caplog):
    kernel = plant(monkeypatch, swiglu, "_swiglu_backward", lambda *_: None)
    assert right("swiglu")
    assert (chosen("swiglu"), kernel.launches, caplog.text) == ("triton:default", 2, "")
    new_process()
    assert right("swiglu")
    assert kernel.launches == 3
    monkeypatch.setattr(triton, "__version__", "99")
    new_process()
    assert right("swiglu")
    assert kernel.launches == 5


def test_ranks_run_what_the_first_of_them_chose(monkeypatch):
    def verdict(variant, **found):
        new_process()
        monkeypatch.setattr(tuning, "tune", lambda *_: backends.Verdict(variant, **found))
        return backends.verdict_for("swiglu", "triton", torch.device(DEVICE), torch.float32, backends.Sizes())

    monkeypatch.setattr(backends, "_store", None)  # so that it is put back
    backends.share_verdicts(torch.distributed.HashStore())
    assert [verdict(own).variant for own in ("triton:default", "reference")] == ["triton:default"] * 2
    with pytest.raises(ops.BackendError, match=r"another rank runs swiglu as triton:default.* disagrees"):
        verdict("reference", rejected={"triton:default": "disagrees"})


@pytest.mark.parametrize(("fault", "words"), [(wrong_gradient, "disagrees"), (no_compile, "no such instruction")])
def test_a_faulty_kernel_is_replaced_under_auto_and_raises_by_name(fault, words, monkeypatch, caplog):
    with monkeypatch.context() as faulty:
        plant(faulty, swiglu, "_swiglu_backward", fault)
        assert right("swiglu")
        assert right("swiglu", case="one")
        (line,) = caplog.messages
        assert line.startswith("Triton's swiglu")
        assert words in line
        assert line.endswith("using the reference instead")
        with pytest.raises(ops.BackendError, match=words):
            right("swiglu", "triton")
    new_process()  # a failure may have been the machine's, so it is not remembered
    assert right("swiglu")
    assert chosen("swiglu") == "triton:default"


def test_a_damaged_cache_is_made_again(tmp_path):
    assert right("swiglu")
    (path,) = tmp_path.rglob("rffm.json")
    path.write_text("{")
    new_process()
    assert right("swiglu")
    assert "triton:default" in path.read_text()


def test_the_fastest_right_tiles_are_taken(clock, monkeypatch):
    wide = tiles.CANDIDATES["project_swiglu"][2].columns
    plant(
        monkeypatch, mlp_block, "_project_swiglu", lambda args, options: options["COLUMNS"] == wide and args[4].neg_()
    )
    clock.update(
        {
            "triton:project_swiglu=1": 0.9,
            "triton:project_swiglu=2": 0.1,
            "triton:project_swiglu=1,project_residual=2": 0.8,
        }
    )
    assert right("mlp_block", dtype=torch.bfloat16, case="one")
    assert chosen("mlp_block") == "triton:project_swiglu=1,project_residual=2"


def test_the_plain_block_and_cudnn_win_where_they_are_faster(clock):
    clock.update({"auto:plain": 0.5, "reference:cudnn": 0.5})
    assert right("mlp_block", dtype=torch.bfloat16, case="one")
    assert right("causal_attention", case="one")
    assert (chosen("mlp_block"), chosen("causal_attention")) == ("auto:plain", "reference:cudnn")
    new_process()
    assert right("causal_attention", "triton", case="one")
    assert right("causal_attention", case="odd")  # mostly padding
    assert chosen("causal_attention") == "triton:default"


def test_a_faulty_fused_block_runs_unfused(monkeypatch, caplog):
    plant(monkeypatch, mlp_block, "_project_swiglu", lambda args, options: args[4].neg_())
    assert right("mlp_block", dtype=torch.bfloat16, case="one")
    assert chosen("mlp_block") == "auto:plain"
    assert ["unfused" in line for line in caplog.messages] == [True]


def test_candidates_are_really_timed(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(tuning, "CHECKED_LENGTHS", [3])
    sizes = backends.Sizes(query_heads=1, kv_heads=1, head_width=32, tokens=8, length=8)
    verdict = tuning.Trial(OPS["causal_attention"], "auto", torch.device(DEVICE), torch.float32, sizes).run()
    assert verdict.seconds.keys() == {"triton:default", "reference:cudnn"}
    assert 0 < verdict.seconds[verdict.variant] <= min(verdict.seconds.values()) / tuning.MARGIN


def test_tuning_repeats_no_update_and_draws_no_random_number():
    op, state = OPS["adamw"], torch.get_rng_state()
    ours, theirs = (op.arguments(Draw(torch.float32, DEVICE), 4, 64) for _ in range(2))
    op.function(*ours), op.function(*theirs, backend="reference")
    assert chosen("adamw") == "triton:default"
    assert_close(tensors_in(ours), tensors_in(theirs))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_choice_is_made_while_the_step_compiles(monkeypatch, caplog):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr("rffm.optim.step._graphs", lambda function, on_gpu: torch.compile(function))
    plant(monkeypatch, swiglu, "_swiglu_backward", no_compile)
    step, reference = toy_step("auto", compile=True, device=DEVICE), toy_step("reference", device=DEVICE)
    batch = ragged_batch(device=DEVICE)
    assert step(batch) == pytest.approx(reference(batch), rel=1e-4)
    assert (chosen("swiglu"), chosen("add_rms_norm")) == ("reference", "triton:default")
