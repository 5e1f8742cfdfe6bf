import copy
import dataclasses
import itertools
import math
import pickle
import re

import pytest
import torch
import torch.nn.utils.prune
from safetensors.torch import save_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import rffm
import rffm.optim.step
from rffm.batch import micro_batches
from tests.support import BACKENDS, GPU, device_of, python, ragged_batch, toy_config, toy_step

each_compile = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def quick_compiler(request, monkeypatch):
    """Trace as always, but run the graph without generating code, and count the graphs."""
    graphs, compile = [], torch.compile

    def counting(graph, inputs, **_):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        graphs.append(graph)
        return compiled

    if "inductor" not in request.node.name:
        monkeypatch.setattr(
            torch, "compile", lambda function, **options: compile(function, backend=counting, **options)
        )
    yield graphs
    rffm.optim.step._graphs.cache_clear()
    torch.compiler.reset()


def snapshot(step):
    return copy.deepcopy((step.task.state_dict(), step.optimizer.state_dict()["state"]))


class Plain:
    """The same training in plain PyTorch."""

    def __init__(self, step):
        self.task = copy.deepcopy(step.task)
        self.optimizer = torch.optim.AdamW(self.task.parameters())
        self.optimizer.load_state_dict(copy.deepcopy(step.optimizer.state_dict()))

    def __call__(self, batch):
        self.optimizer.zero_grad()
        loss = self.task(batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.task.parameters(), 1.0)
        self.optimizer.step()
        return loss.item(), norm.item()


def assert_follows(step, plain, seed=0, device="cpu"):
    batch = ragged_batch(seed, device=device)
    result = step(batch)
    assert (result.loss, result.gradient_norm) == pytest.approx(plain(batch), rel=1e-4)
    assert_close(snapshot(step), snapshot(plain), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("preset", ["mini", "tiny"])
def test_the_step_is_pytorchs(preset, backend, device):
    step = toy_step(backend, preset, optimizer__eps=1e-5)
    plain = Plain(step)
    assert isinstance(step.optimizer, torch.optim.AdamW)
    for seed in range(3):
        assert_follows(step, plain, seed, device)
    result = step(ragged_batch(device=device))
    assert (type(result.loss), type(result.target_patches), result.target_patches) == (float, int, 17)


def test_bf16_keeps_float32_weights(backend, device):
    exact, rounded = toy_step(backend), toy_step(backend, precision="bf16")
    for seed in range(3):
        expected, actual = (step(ragged_batch(seed, device=device)).loss for step in (exact, rounded))
        assert actual != expected
        assert actual == pytest.approx(expected, rel=5e-3)
    assert {parameter.dtype for parameter in rounded.task.parameters()} == {torch.float32}


@each_compile
def test_micro_batches_give_the_whole_batchs_step(compile):
    step = toy_step(train__micro_batch_tokens=12, optimizer__eps=1e-5, compile=compile)
    assert_follows(step, Plain(step))


def test_a_micro_batch_may_have_no_target():
    batch = ragged_batch()
    batch.element_mask[0, 1:] = False
    split, whole = (toy_step(train__micro_batch_tokens=tokens)(batch) for tokens in (1, 1000))
    assert split == pytest.approx(whole)


@pytest.mark.parametrize(
    ("examples", "most", "sizes"),
    [(256, 256, [256]), (256, 100, [64] * 4), (96, 20, [16] * 6), (97, 40, [33, 33, 31]), (3, 0, [1] * 3)],
)
def test_micro_batches_are_equal_where_the_batch_divides(examples, most, sizes):
    assert [len(range(examples)[rows]) for rows in micro_batches(examples, 10, 10 * most + 9)] == sizes


def test_a_large_batch_is_split_by_default():
    config = rffm.load_config("small", ["device=cpu"])
    step = rffm.build_step(rffm.build_task(config), config)
    assert 8 * 259 < step.micro_batch_tokens < 64 * 259


class Sqrt(torch.nn.Module):
    """Finite forward, and an infinite slope."""

    def forward(self, x):
        return x + (x * 0).sqrt()


def spoil(step, batch, stage):
    """Returns the name that the error should give."""
    task = step.task
    match stage:
        case "input":
            batch.patches[0, 0, 0] = math.nan
            return "patches"
        case "parameters":
            task.head[2].bias.data[3] = math.inf
            return "head.2.bias"
        case "forward":
            task.head[2].bias.data[3] = 1e30  # finite, and its square is not
            return "loss"
        case "gradients":
            task.head.append(Sqrt())
            return next(iter(dict(task.named_parameters())))
        case "update":
            step.optimizer.param_groups[0]["lr"] = 1e39
            return next(iter(dict(task.named_parameters())))


def assert_check_fires(step, stage, device="cpu"):
    batch = ragged_batch(device=device)
    step(batch)
    name, before = spoil(step, batch, stage), snapshot(step)
    with pytest.raises(rffm.NonFiniteError, match=f"{stage}.*{name}") as caught:
        step(batch)
    assert caught.value.stage == pickle.loads(pickle.dumps(caught.value)).stage == stage
    if stage != "update":
        assert_close(snapshot(step), before, rtol=0, atol=0)


each_stage = pytest.mark.parametrize("stage", ["input", "parameters", "forward", "gradients", "update"])


@each_stage
def test_each_check_fires(stage, backend, device):
    assert_check_fires(toy_step(backend), stage, device)


@each_stage
def test_each_check_fires_when_compiled(stage):
    assert_check_fires(toy_step(compile=True), stage)


@each_stage
def test_each_check_fires_with_micro_batches_and_another_optimizer(stage, monkeypatch):
    monkeypatch.setitem(rffm.OPTIMIZERS, "adam", lambda parameters, config: torch.optim.Adam(parameters, fused=True))
    assert_check_fires(toy_step(optimizer__name="adam", train__micro_batch_tokens=1), stage)


def test_known_metadata_is_checked_and_masked_values_are_not():
    batch = ragged_batch(fill=math.nan)
    assert toy_step()(batch) == toy_step()(ragged_batch())
    batch.metadata[0, 1] = math.inf
    with pytest.raises(rffm.NonFiniteError, match=r"input.*metadata"):
        toy_step()(batch)


@pytest.mark.parametrize("patches", [0, 1, 9])
def test_a_batch_with_no_target_is_refused(patches):
    step, batch = toy_step(), ragged_batch()
    batch.element_mask[:, 1::2] = False
    batch = dataclasses.replace(batch, patches=batch.patches[:, :patches], element_mask=batch.element_mask[:, :patches])
    before = snapshot(step)
    with pytest.raises(rffm.RffmError, match="no valid target"):
        step(batch)
    assert_close(snapshot(step), before, rtol=0, atol=0)


def test_the_host_waits_once(backend, device, monkeypatch):
    step, batch, reads = toy_step(backend, train__micro_batch_tokens=24), ragged_batch(device=device), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
                indexing = op is torch.ops.aten.index.Tensor and all(
                    i is None or i.dtype != torch.bool for i in args[1]
                )
                reads.extend([] if indexing else [op])
            return op(*args, **kwargs or {})

    step(batch)  # on a GPU, the first step autotunes
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append("tolist") or tolist(self))
    with Watch():
        step(batch)
    assert reads == ["tolist"]


def load_weights(trainer):
    trainer.task.load_state_dict(rffm.build_task(toy_config(seed=5)).state_dict())


def load_optimizer(trainer):
    other = toy_step(optimizer__learning_rate=0.01, optimizer__eps=1e-5)
    other(ragged_batch(7)), other(ragged_batch(8))
    trainer.optimizer.load_state_dict(other.optimizer.state_dict())


def edit_in_place(trainer):
    trainer.task.model.backbone.layers[0].self_attn.k_proj.weight.data.mul_(-2)


def replace_data(trainer):
    weight = trainer.task.model.backbone.layers[0].self_attn.q_norm.weight
    weight.data = torch.linspace(0.5, 2, len(weight))


def share_memory(trainer):
    trainer.task.head.share_memory()


def clear_state(trainer):
    trainer.optimizer.state.clear()


def hook_gradient(trainer):
    trainer.task.head[0].weight.register_hook(lambda gradient: gradient * -3)


def hook_module(trainer):
    trainer.task.head[0].register_forward_hook(lambda module, inputs, output: output * 2)


def prune(trainer):
    torch.nn.utils.prune.l1_unstructured(trainer.task.model.backbone.layers[0].mlp.up_proj, "weight", 0.5)


def freeze(trainer):
    trainer.task.model.backbone.layers[0].mlp.up_proj.requires_grad_(False)


def zero_grad(trainer):
    trainer.optimizer.zero_grad(set_to_none=False)
    trainer.task.zero_grad()


def change_settings(trainer):
    trainer.optimizer.param_groups[0].update(lr=0.02, weight_decay=0.5, betas=(0.5, 0.6))


def regroup(trainer):
    trainer.optimizer.add_param_group(
        {"params": [trainer.optimizer.param_groups[0]["params"].pop(0)], "lr": 0.03, "eps": 1e-5}
    )


def maximize(trainer):
    trainer.optimizer.param_groups[0]["maximize"] = True


@each_compile
@pytest.mark.parametrize(
    "habit",
    [
        replace_data,
        share_memory,
        clear_state,
        hook_gradient,
        hook_module,
        prune,
        load_weights,
        load_optimizer,
        edit_in_place,
        freeze,
        zero_grad,
        change_settings,
        regroup,
        maximize,
    ],
)
def test_pytorch_habits_take_effect_at_the_next_step(habit, compile):
    if compile and habit is prune:
        pytest.skip("the compiler refuses pruning, loudly")
    step = toy_step(optimizer__eps=1e-5, compile=compile)
    plain = Plain(step)
    assert_follows(step, plain)
    habit(step), habit(plain)
    assert_follows(step, plain, seed=1)


@each_compile
def test_a_copy_of_a_step_trains_its_own_weights(compile):
    step = toy_step(compile=compile, optimizer__eps=1e-5)
    step(ragged_batch())
    before = snapshot(step)
    for twin in copy.deepcopy(step), pickle.loads(pickle.dumps(step)):
        assert_follows(twin, Plain(twin))
    assert_close(snapshot(step), before, rtol=0, atol=0)


@each_compile
def test_an_unused_parameter_is_left_alone(compile):
    config = toy_config(compile=compile, optimizer__eps=1e-5)
    task = rffm.build_task(config)
    task.unused = torch.nn.Parameter(torch.ones(3))
    step = rffm.build_step(task, config)
    assert_follows(step, Plain(step))
    assert task.unused.grad is None


def test_weights_that_are_tied_by_memory_alone_are_refused():
    step = toy_step()
    mlp = step.task.model.backbone.layers[0].mlp
    mlp.up_proj.weight.data = mlp.gate_proj.weight.data
    with pytest.raises(rffm.RffmError, match="share their memory"):
        step(ragged_batch())


def test_other_types_of_weights():
    config = toy_config("auto", device="cpu")
    step, expected = rffm.build_step(rffm.build_task(config), config), toy_step()
    for seed in range(2):
        assert step(ragged_batch(seed)) == pytest.approx(expected(ragged_batch(seed)), rel=1e-4)
        step.task.double()
    step.task.float().model.backbone.requires_grad_(False).bfloat16()
    assert math.isfinite(step(ragged_batch()).loss)
    step.task.model.backbone.norm.weight.data[0] = math.nan
    with pytest.raises(rffm.NonFiniteError, match=r"parameters.*backbone\.norm\.weight"):
        step(ragged_batch())


def test_weights_and_state_live_in_flat_buffers_and_save_alone(tmp_path):
    step = toy_step()
    with torch.no_grad():
        step(ragged_batch())
    parameters = list(step.task.parameters())
    for tensors in parameters, [x.grad for x in parameters], [step.optimizer.state[x]["exp_avg"] for x in parameters]:
        assert all(0 <= b.data_ptr() - a.data_ptr() - a.nbytes < 4096 for a, b in itertools.pairwise(tensors))
    save_file(step.task.state_dict(), tmp_path / "weights")
    assert parameters[0].untyped_storage().nbytes() == parameters[0].nbytes


def test_recomputation_runs_each_layer_twice_for_the_same_step(monkeypatch):
    from rffm_kernels import cpu

    kept, recomputed = (toy_step(model__layers=2, model__recompute=flag) for flag in (False, True))
    calls, library = [], cpu._library
    monkeypatch.setattr(
        cpu, "_library", type("Spy", (), {"__getattr__": lambda _, x: calls.append(x) or getattr(library, x)})()
    )
    assert kept(ragged_batch()) == recomputed(ragged_batch())
    assert_close(snapshot(kept), snapshot(recomputed), rtol=0, atol=0)
    assert sum(name == "attention_block_forward" for name in calls) == 2 + 4
    assert recomputed.micro_batch_tokens != kept.micro_batch_tokens


def test_a_mistake_keeps_its_message_when_compiled():
    with pytest.raises(rffm.RffmError, match=r"model\.patch_size is 4"):
        toy_step(compile=True)(ragged_batch(patch_size=8))


def test_only_auto_runs_uncompiled_what_does_not_compile(caplog):
    asked, auto, eager = toy_step(compile=True), toy_step(compile="auto"), toy_step()
    auto.runtime = auto.runtime._replace(compile=True)  # as on a GPU
    for step in asked, auto:
        step.task.head.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    with pytest.raises(rffm.ConfigError, match="compile: the step does not compile"):
        asked(ragged_batch())
    assert [auto(ragged_batch()) for _ in range(2)] == [eager(ragged_batch()) for _ in range(2)]
    assert caplog.text.count("Running uncompiled") == 1


def test_a_cuda_graph_would_copy_only_the_batch_and_the_settings(quick_compiler):
    """Any other input stays at one address, as every input that is updated in place must."""
    toy_step(compile=True)(ragged_batch())
    inputs = quick_compiler[0].graph.find_nodes(op="placeholder")
    moving = [node.name for node in inputs if not node.meta["tensor_dict"].get("_dynamo_static_input_type")]
    assert len(inputs) > 20
    assert [name for name in moving if not re.search("batch|controls", name)] == []


def test_optimizer_state_loads_in_place():
    step = toy_step()
    state = step.optimizer.state[step.task.head[0].weight]
    kept = dict(state)
    load_optimizer(step)
    assert all(tensor is kept[key] for key, tensor in step.optimizer.state[step.task.head[0].weight].items())
    assert kept["step"] == 2


@pytest.mark.filterwarnings("error")
def test_outputs_survive_a_step_and_schedulers_work():
    step, batch = toy_step(), ragged_batch()
    scheduler = torch.optim.lr_scheduler.LambdaLR(step.optimizer, lambda done: 1.0 * (done == 0))
    hidden = step.task.model(batch).hidden_states
    kept = hidden.detach().clone()
    step(batch), scheduler.step()
    weights = snapshot(step)[0]
    step(batch)
    assert torch.equal(hidden, kept)
    assert_close(step.task.state_dict(), weights, rtol=0, atol=0)
    assert step.task.head[0].weight.grad.any()


@pytest.mark.parametrize(("preset", "backend"), [("tiny", "reference"), *(("mini", name) for name in BACKENDS)])
def test_one_graph_serves_every_learning_rate_and_the_masks_of_a_bucket(preset, backend, device, quick_compiler):
    compiled, eager = (toy_step(backend, preset, compile=compile, optimizer__eps=1e-5) for compile in (True, False))
    counts = set()
    for seed in range(3):
        batch = ragged_batch(seed, device=device)
        batch.element_mask[0, 3 : 3 + seed] = False
        batch.metadata_mask[2, 0] = True
        batch.element_mask[2, 4:7] = True
        batch = dataclasses.replace(batch)
        counts.add(batch.valid_tokens)
        for step in compiled, eager:
            step.optimizer.param_groups[0]["lr"] = 1e-3 * (1 + seed)
        assert compiled(batch) == pytest.approx(eager(batch), rel=1e-4)
    assert counts == {30, 29, 28}
    assert_close(snapshot(compiled), snapshot(eager), rtol=1e-3, atol=2e-5)
    assert len(quick_compiler) == 1


@pytest.mark.skipif(not GPU, reason="without a GPU, the mock CUDA runtime compiles this step")
def test_the_fused_step_under_inductor():
    compiled, eager = (toy_step("triton", precision="bf16", model__layers=2, compile=flag) for flag in (True, False))
    for seed in range(3):  # the warm-up, the recording and a replay
        batch = ragged_batch(seed, device="cuda")
        assert compiled(batch) == pytest.approx(eager(batch), rel=2e-2)


def assert_inductor_follows_pytorch(backend):
    """Returns the generated code."""
    from torch._inductor.utils import run_and_get_code

    step, device = toy_step(backend, compile=True, model__layers=5, optimizer__eps=1e-5), device_of(backend)
    plain = Plain(step)
    _, (code,) = run_and_get_code(assert_follows, step, plain, 0, device)
    assert_follows(step, plain, 1, device)
    step.task.head[2].bias.data[3] = 1e30
    before = snapshot(step)
    with pytest.raises(rffm.NonFiniteError, match="forward"):
        step(ragged_batch(device=device))
    assert_close(snapshot(step), before, rtol=0, atol=0)
    return code


@pytest.mark.skipif(not GPU, reason="on a CPU it would only test Inductor's own C++, for a minute")
def test_the_reference_step_under_inductor():
    assert_inductor_follows_pytorch("reference")


def test_a_deep_step_under_inductor_in_a_fresh_process():
    """There no earlier graph has shown the compiler our ops, and each block gets the same RoPE tables."""
    script = """
from tests.package.test_step import assert_inductor_follows_pytorch
code = assert_inductor_follows_pytorch("cpu")
print(code.count("= torch.ops.rffm._attention_block_forward"), code.count("= torch.ops.rffm._copy"))
"""
    result = python("-c", script)
    assert result.stdout.split() == ["5", "3"], result.stderr
