import copy
import dataclasses
import math
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import rffm
from tests.support import ragged_batch, toy_config, toy_step

each_compile = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def quick_compiler(request, monkeypatch):
    """Trace as always, but run the graph without generating code, and count the graphs."""
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if "inductor" not in request.node.name:
        monkeypatch.setattr(
            torch, "compile", lambda function, **options: compile(function, backend=counting, **options)
        )
    yield graphs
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
    step, batch, reads = toy_step(backend), ragged_batch(device=device), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
                indexing = op is torch.ops.aten.index.Tensor and all(
                    i is None or i.dtype != torch.bool for i in args[1]
                )
                reads.extend([] if indexing else [op])
            return op(*args, **kwargs or {})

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
    "habit", [load_weights, load_optimizer, edit_in_place, freeze, zero_grad, change_settings, regroup, maximize]
)
def test_pytorch_habits_take_effect_at_the_next_step(habit, compile):
    step = toy_step(optimizer__eps=1e-5, compile=compile)
    plain = Plain(step)
    assert_follows(step, plain)
    habit(step), habit(plain)
    assert_follows(step, plain, seed=1)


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


@pytest.mark.parametrize("preset", ["mini", "tiny"])
def test_one_graph_serves_every_learning_rate_and_the_masks_of_a_capacity(preset, backend, device, quick_compiler):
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


def test_the_step_under_inductor(backend, device):
    step = toy_step(backend, compile=True, optimizer__eps=1e-5)
    plain = Plain(step)
    for seed in range(2):
        assert_follows(step, plain, seed, device)
    step.task.head[2].bias.data[3] = 1e30
    before = snapshot(step)
    with pytest.raises(rffm.NonFiniteError, match="forward"):
        step(ragged_batch(device=device))
    assert_close(snapshot(step), before, rtol=0, atol=0)
