"""The search, on planted measurements; the worker's checks, on planted faults; and the worker process, on the mock."""

import signal
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import rffm_kernels as ops
from bench import mock_cuda
from rffm_kernels import backends
from rffm_kernels.equivalence import disagreements, tensors_in
from rffm_kernels.table import OPS, Draw
from rffm_kernels.variants import DEFAULT, Measurement, Problem, Sizes, Variant
from tests.support import GPU, device_of

triton = pytest.importorskip("triton")

from rffm_kernels import autotune, worker  # noqa: E402
from rffm_kernels.triton import decoder, mlp_block, tiles  # noqa: E402

DEVICE = torch.device(device_of("triton"))
MLP = {"width": 8, "feed_forward": 8, "tokens": 16}
ATTENTION = {"query_heads": 1, "kv_heads": 1, "head_width": 32, "tokens": 8, "length": 8}
UNFUSED, CUDNN = Variant("triton", fused=False), Variant("triton", fused=False, cudnn=True)

needs_mock = pytest.mark.skipif(bool(mock_cuda.obstacle()), reason=str(mock_cuda.obstacle()))


def new_process():
    for cached in backends.choose_backend, backends.warn_once:
        cached.cache_clear()
    backends.tunings.clear()


@pytest.fixture(autouse=True)
def autotuning(monkeypatch, tmp_path):
    """Without a GPU, the interpreter is autotuned as if it were one."""
    monkeypatch.setitem(backends.KERNEL_BACKENDS, "cpu", "triton")
    monkeypatch.setattr(backends, "TUNED_DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(backends, "FEWEST_ELEMENTS", {})  # a GPU has none
    monkeypatch.setattr(backends, "fingerprint", lambda: str(tmp_path))  # a cache of its own
    monkeypatch.setattr(worker, "CHECKED_LENGTHS", [9, 1])
    monkeypatch.setattr(worker, "TIMED_RUNS", 2)
    if not GPU:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    new_process()
    yield
    new_process()


@pytest.fixture
def answer(monkeypatch):
    """Replace the worker by a function of a variant. Returns the list of the variants that it is asked to measure."""

    def install(function):
        def ask(name, problem, variant, *_):
            if name == "measure":
                asked.append(variant)
                return function(variant)

        asked = []
        monkeypatch.setattr(autotune.worker, "ask", ask)
        return asked

    return install


@pytest.fixture
def in_process(monkeypatch):
    """Run the worker's checks in this process, where faults can be planted."""
    monkeypatch.setattr(autotune.worker, "ask", lambda name, *request: name == "measure" and worker.measure(*request))


def choice(op, name="auto", **sizes):
    new_process()
    backends.variant_for(op, name, torch.empty(0, dtype=torch.bfloat16, device=DEVICE), **sizes)
    (tuning,) = backends.tunings.values()
    return tuning.variant


def tile(kernel, index):
    return kernel, tiles.candidates(kernel, torch.bfloat16)[index]


def test_the_fastest_right_tile_of_each_kernel_is_taken(answer):
    fast, wrong, also_fast = tile("project_swiglu", 1), tile("project_swiglu", 2), tile("project_residual", 1)
    gains = {fast: 0.1, wrong: 0.5, also_fast: 0.1, tile("project_norm_backward", 1): 0.005}  # the last is noise
    answer(lambda v: Measurement(0, 1 - sum(gains.get(t, 0) for t in v.tiles), "disagrees" * (wrong in v.tiles)))
    assert choice("mlp_block", **MLP).tiles == (fast, also_fast)


def test_variants_that_keep_more_need_spare_memory(answer):
    asked = answer(lambda variant: Measurement(0, 0.5 ** (1 - variant.fused + variant.cudnn)))
    assert choice("mlp_block", **MLP) == choice("attention_block", **ATTENTION) == DEFAULT
    assert all(variant.fused for variant in asked)
    assert choice("mlp_block", **MLP, spare_memory=1) == UNFUSED
    assert choice("attention_block", **ATTENTION, spare_memory=1) == CUDNN


def test_cudnn_is_tried_only_under_auto_and_with_little_padding(answer):
    answer(lambda variant: Measurement(0, 0.5 if variant.cudnn else 1))
    assert choice("causal_attention", **ATTENTION) == CUDNN
    assert choice("causal_attention", "triton", **ATTENTION) == DEFAULT
    assert choice("causal_attention", **ATTENTION | {"length": -8}) == DEFAULT


def test_a_measurement_is_cached_for_these_versions(answer, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    asked = answer(lambda _: Measurement(0))
    assert [choice("swiglu"), choice("swiglu", "triton"), len(asked)] == [DEFAULT, DEFAULT, 1]
    (path,) = tmp_path.rglob("rffm-*.json")
    path.write_text("{")
    assert [choice("swiglu"), choice("swiglu"), len(asked)] == [DEFAULT, DEFAULT, 2]
    monkeypatch.setattr(triton, "__version__", "99")
    assert [choice("swiglu"), len(asked)] == [DEFAULT, 3]


def test_a_failure_that_may_be_the_machines_is_not_cached(answer, caplog):
    answer(lambda _: Measurement(rejection="failed (OSError)", repeatable=False))
    assert choice("mlp_block", **MLP) == UNFUSED
    assert caplog.messages == ["Triton's mlp_block failed (OSError); falling back to its unfused form"]
    answer(lambda _: Measurement(0, 1))
    assert choice("mlp_block", **MLP) == DEFAULT


def test_ranks_run_what_the_first_of_them_chose(monkeypatch):
    def chosen(own, measured):
        monkeypatch.setattr(autotune, "tune", lambda *_: (own, measured))
        return choice("mlp_block")

    first = Variant("triton", tiles=(tile("project_swiglu", 1),))
    monkeypatch.setattr(backends, "_store", None)  # so that it is put back
    backends.share_tunings(torch.distributed.HashStore())
    assert str(chosen(first, {})) == str(chosen(DEFAULT, {})) == str(first)
    with pytest.raises(ops.BackendError, match=r"another rank runs mlp_block as triton, project_swiglu .* disagrees"):
        chosen(DEFAULT, {first: Measurement(rejection="disagrees")})


def dying_worker(monkeypatch, ending):
    """A worker that takes a request, and ends so."""
    script = f"import os, signal, sys; os.read(int(sys.argv[1]), 1 << 16); {ending}"
    monkeypatch.setattr(autotune, "WORKER", [sys.executable, "-I", "-S", "-c", script])
    monkeypatch.setattr(autotune, "worker", autotune.Worker())


@pytest.mark.parametrize(("number", "words"), [(signal.SIGALRM, "hangs"), (signal.SIGSEGV, "crashes")])
def test_a_candidate_that_ends_the_worker_is_skipped_from_then_on(number, words, answer, monkeypatch, caplog):
    dying_worker(monkeypatch, f"signal.raise_signal({number})")
    assert choice("swiglu") == Variant("reference")
    assert f"Triton's swiglu {words}" in caplog.text
    asked = answer(lambda _: Measurement(0))
    assert (choice("swiglu"), asked) == (Variant("reference"), [])


@pytest.mark.parametrize(
    ("ending", "words"), [("sys.exit('no memory')", "no memory"), ("signal.raise_signal(9)", "-9")]
)
def test_a_worker_that_ends_for_another_reason_blames_no_candidate(ending, words, answer, monkeypatch, caplog):
    dying_worker(monkeypatch, ending)
    assert choice("swiglu") == DEFAULT
    assert words in caplog.text
    monkeypatch.setattr(autotune, "WORKER", None)  # it is not started again
    assert choice("swiglu") == DEFAULT
    asked = answer(lambda _: Measurement(0))
    assert (choice("swiglu"), asked) == (DEFAULT, [DEFAULT])


class Planted:
    """A kernel that launches as the real one does, and then commits a fault."""

    def __init__(self, kernel, fault):
        self.kernel, self.fault = kernel, fault

    def __getitem__(self, grid):
        return lambda *args, **options: (self.kernel[grid](*args, **options), self.fault(args, options))


def plant(monkeypatch, module, name, fault):
    monkeypatch.setattr(module, name, Planted(getattr(module, name), fault))


def wrong_gradient(args, options):
    args[3].mul_(1.001)


def no_compile(args, options):
    raise triton.CompilationError(None, None, "no such instruction")


@pytest.mark.parametrize(("fault", "words"), [(wrong_gradient, "disagrees"), (no_compile, "no such instruction")])
def test_a_faulty_kernel_falls_back_under_auto_and_raises_by_name(fault, words, in_process, monkeypatch, caplog):
    plant(monkeypatch, decoder, "_swiglu_backward", fault)
    op = OPS["swiglu"]
    for case in "odd", "one":
        assert not disagreements(op, op.arguments(Draw(torch.float32, DEVICE), *op.cases[case]), "auto", torch.float32)
    (line,) = caplog.messages
    assert line.startswith("Triton's swiglu") and words in line and line.endswith("falling back to the reference")
    with pytest.raises(ops.BackendError, match=words):
        ops.swiglu(*torch.ones(2, 3, device=DEVICE), backend="triton")


def test_faults_that_show_only_at_full_size_are_rejected(monkeypatch):
    def at_full_size(args, options):
        hidden = args[4]
        if len(hidden) == 19 and options["ROWS"] == 64:
            fault(hidden)

    problem = Problem("mlp_block", DEVICE, torch.float16, Sizes(**MLP))
    candidate, flips = Variant("triton", tiles=(tile("project_swiglu", 1),)), iter(range(100))
    plant(monkeypatch, mlp_block, "_project_swiglu", at_full_size)
    for fault, words in [  # noqa: B007
        (lambda hidden: hidden[-1].neg_(), "at full size"),
        (lambda hidden: hidden.view(torch.int16).bitwise_xor_(next(flips) % 2), "race"),
    ]:
        assert words in worker.measure(problem, candidate, DEFAULT).rejection


@pytest.mark.parametrize("variant", [DEFAULT, CUDNN], ids=str)
def test_candidates_are_really_timed(variant):
    found = worker.measure(Problem("causal_attention", DEVICE, torch.float32, Sizes(**ATTENTION)), variant, None)
    assert (found.rejection, found.error < 1e-5, 0 < found.seconds < float("inf")) == ("", True, True)


def test_autotuning_repeats_no_update_and_draws_no_random_number(in_process):
    op, state = OPS["adamw"], torch.get_rng_state()
    ours, theirs = (op.arguments(Draw(torch.float32, DEVICE), 4, 64) for _ in range(2))
    op.function(*ours), op.function(*theirs, backend="reference")
    assert {DEFAULT} == {variant for tuning in backends.tunings.values() for variant in tuning.measured}
    assert_close(tensors_in(ours), tensors_in(theirs))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_choice_is_made_while_the_compiler_traces(answer):
    def both(x):
        return ops.swiglu(x, x) + ops.add_rms_norm(x, None, x[0])[0]

    results = iter([Measurement(rejection="disagrees"), Measurement(0)])
    answer(lambda _: next(results))
    graphs, x = [], torch.rand(2, 8, device=DEVICE)
    found = torch.compile(both, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(x)
    assert_close(found, both(x))
    assert "_add_rms_norm_forward" in graphs[0] and "_swiglu_forward" not in graphs[0]


def on_the_mock(script, tmp_path, **variables):
    """Run a script, which has no main guard, on a mock H100."""
    (path := tmp_path / "script.py").write_text(script)
    environment = mock_cuda.environment(mock_cuda.CARDS["H100"], tmp_path) | variables
    return subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True, check=False)


@needs_mock
def test_a_candidate_that_breaks_the_context_costs_no_run(tmp_path):
    script = """
import torch
from rffm_kernels import autotune, backends, table

autotune.KERNELS["causal_attention"] = ("attention_forward",)  # its second tile config alone has 8 warps
op = table.OPS["causal_attention"]
for process in range(2):
    backends.tunings.clear()
    out = op.function(*op.arguments(table.Draw(torch.bfloat16, "cuda"), [8], 1, 1, 32), backend="triton")
    torch.cuda.synchronize()
    (tuning,) = backends.tunings.values()
    print([found.rejection[:23] for found in tuning.measured.values()])
    autotune.worker = None  # the second time, all comes from the cache
"""
    result = on_the_mock(script, tmp_path, MOCK_CUDA_FAULT="_attention_forward", MOCK_CUDA_FAULT_THREADS="256")
    assert result.stdout.splitlines() == [str(["", "breaks the CUDA context", ""])] * 2, result.stderr
    assert result.stderr.count("skipping [triton, attention_forward 128x64 8 warps 2 stages] from now on") == 1


@needs_mock
def test_with_no_c_compiler_the_reference_runs_on_a_fused_attention_kernel(tmp_path):
    script = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from rffm_kernels import BackendError, choose_backend, table

class Show(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "scaled_dot_product" in op.name():
            print(op.name(), [x.shape[1] for x in args[:3]])
        return op(*args, **kwargs or {})

op = table.OPS["causal_attention"]
with Show():
    op.function(*op.arguments(table.Draw(torch.float32, "cuda"), [8], 6, 2, 64))
try:
    choose_backend("triton", torch.device("cuda"))
except BackendError as error:
    print(error)
"""
    result = on_the_mock(script, tmp_path, CC=str(tmp_path / "missing"))
    kernel, error = result.stdout.splitlines()
    assert kernel == "aten::_scaled_dot_product_efficient_attention [6, 6, 6]"  # torch 2.11 takes no fewer key heads
    assert "needs a C compiler" in error
    assert result.stderr.splitlines() == [f"Using the reference back end, because {error}"]
