"""The models on their kernels are the plain layers, whatever is done to them."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from bench.classifier_baseline import BASELINES
from rffm.nn.model import build_model, stages
from rffm_kernels import BackendError, cpu
from rffm_kernels.backends import Choice
from tests.support import GPU

pytestmark = pytest.mark.parametrize("name", BASELINES)
X = torch.randn(5, 1, 2, 6, generator=torch.Generator().manual_seed(0))
close = functools.partial(assert_close, rtol=1e-3, atol=5e-4, check_dtype=False)


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch):
    monkeypatch.setattr(stages, "FEWEST_SAMPLES", 2)
    monkeypatch.setattr(stages, "FEWEST_EXAMPLES", 1)


def pair(name, samples=6):
    """Our model and the baseline, in eval mode, with the same weights and with norms that are far from the identity."""
    torch.manual_seed(0)
    model, baseline = build_model(name, samples, 3), BASELINES[name](samples, 3)
    for key, x in model.state_dict().items():
        if x.dim() == 1:
            x.uniform_(0.5, 1.5) if key.endswith("running_var") else x.uniform_(-1, 1)
    baseline.load_state_dict(model.state_dict())
    for layer in *model.children(), *baseline.children():
        if isinstance(layer, nn.BatchNorm1d):
            layer.eps = 0.1  # over a few examples some units barely vary, which would magnify any rounding
    return model.eval(), baseline.eval()


def observe(model, x=X):
    """The logits, every gradient, and the state afterwards."""
    x = x.detach().requires_grad_()
    logits = model(x)
    gradients = torch.autograd.grad(logits.sin().sum(), [x, *(p for p in model.parameters() if p.requires_grad)])
    return logits, [gradient / gradient.abs().max().clamp_min(1) for gradient in gradients], model.state_dict()


@pytest.mark.parametrize(
    ("backend", "examples", "in_cpp"),
    [("auto", 16, True), ("auto", 1, False), ("cpu", 1, True), ("reference", 16, False)],
)
def test_the_back_end_and_the_size_decide_whether_the_kernels_run(name, backend, examples, in_cpp, monkeypatch):
    class Library:
        def __getattr__(self, function):
            called.add(function)
            return getattr(library, function)

    monkeypatch.undo()
    called, library, model = set(), cpu._library, build_model(name, 16, 3).train(examples > 1)
    monkeypatch.setattr(cpu, "_library", Library())
    model.backend = backend
    model(torch.randn(examples, 1, 2, 16)).sum().backward()
    assert [kernel in called for kernel in ("relu_norm_backward", "project_backward")] == [in_cpp] * 2
    assert ("gru_backward" in called) == (name == "CLDNN" and backend != "reference")
    assert backend != "reference" or not called


def test_a_named_back_end_that_cannot_run_raises(name):
    model = build_model(name, 6, 3).double()
    model.backend = "cpu"
    with pytest.raises(BackendError, match="float64"):
        model(X.double())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("samples", "fewest"), [(1, 2), (6, 2), (37, 2), (6, 256), (19, 256)])
def test_logits_gradients_and_statistics_of_strided_input(name, samples, fewest, training, monkeypatch):
    def canonical(layer, inputs, output):  # torch's BatchNorm misreads some strides of a gradient of one sample
        output.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))

    monkeypatch.setattr(stages, "FEWEST_SAMPLES", fewest)
    model, baseline = pair(name, samples)
    for layer in baseline.children():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(canonical)
    x = torch.randn(samples, 2, 1, 14).permute(3, 2, 1, 0)[::2]
    close(observe(model.train(training), x), observe(baseline.double().train(training), x.double()))


def test_nothing_is_stale_after_any_change_of_weights(name):
    def step(model):
        model(X).sum().backward()
        torch.optim.SGD(model.parameters(), 1e-3).step()

    other = BASELINES[name](6, 3).state_dict()
    changes = (
        lambda model: model.conv2.weight.data.mul_(-1),
        lambda model: [x.data.mul_(2) for x in model.buffers()],
        lambda model: setattr(model.conv1, "weight", nn.Parameter(model.conv1.weight.flip(3))),
        step,
        lambda model: model.load_state_dict(other),
    )
    model, baseline = pair(name)
    for change in changes:
        before = model.outputs(X)
        change(model), change(baseline)
        close(model.outputs(X), baseline(X))
        assert not torch.allclose(model.outputs(X), before)


def test_graphs_outlive_later_passes(name):
    def gradients(model):
        loss = model.train()(X).sin().sum() + model(2 * X + 1).cos().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return model.conv1.weight.grad / model.conv1.weight.grad.abs().max()

    close(*map(gradients, pair(name)))


@pytest.mark.parametrize("training", [False, True])
def test_a_gradient_penalty(name, training):
    def gradients(model):
        x = X.clone().requires_grad_()
        slope = torch.autograd.grad(model.train(training)(x).sin().sum(), x, create_graph=True)[0]
        found = torch.autograd.grad(slope.square().sum(), [model.conv1.weight, model.conv2.weight, model.dense1.weight])
        return [gradient / gradient.abs().max() for gradient in found]

    close(*map(gradients, pair(name)))


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return model.conv1.weight.new_tensor(model(X).dtype == torch.bfloat16)


def under_inference_mode(model):
    with torch.inference_mode():
        return model.train()(X), model.state_dict()


def operations(model):
    with FlopCounterMode(display=False) as counter:
        model(X)
    return counter.get_total_flops()


def forward_derivative(model):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(X, X.flip(0)))).tangent


USES = {
    "float64": lambda model: observe(model.double(), X.double()),
    "autocast": under_autocast,
    "inference mode": under_inference_mode,
    "dispatch mode": operations,
    "forward mode": forward_derivative,
    "func.grad": lambda model: torch.func.grad(lambda x: model(x).sum())(X),
    "batched backward": lambda model: torch.autograd.functional.jacobian(model, X[:2], vectorize=True),
    "checkpoint": lambda model: observe(Checkpointed(model)),
    "channels last": lambda model: observe(model.to(memory_format=torch.channels_last)),
    "empty batch": lambda model: model.train()(X[:0]),
}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=False)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_pytorchs_modes(name, use):
    close(*map(use, pair(name)))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_on_a_gpu(name):
    model, baseline = (model.cuda() for model in pair(name))
    close(model.outputs(X), baseline(X.cuda()).cpu(), atol=1e-2)


def test_without_the_kernels(name, monkeypatch):
    monkeypatch.setattr(stages.ops, "choose_backend", lambda *_: Choice("reference", "it was not built"))
    monkeypatch.setattr(cpu, "_library", None)
    close(*map(observe, pair(name)))


def test_a_hook_on_any_layer_sees_what_the_plain_layers_give(name):
    model, _ = pair(name)
    plain, seen = copy.deepcopy(model).double(), []
    for layer, twin in zip(model.children(), plain.children(), strict=True):
        with layer.register_forward_pre_hook(record := lambda _, x: seen.append(x[0])):
            model(X)
        with twin.register_forward_pre_hook(record):
            plain(X.double())
        assert len(seen) == 2 and seen[0].is_contiguous() == seen[1].is_contiguous()
        close(seen.pop(), seen.pop())


def test_global_and_backward_hooks_run(name):
    (model, _), seen = pair(name), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        model(X)
    assert set(seen) == set(model.modules())
    model.conv2.register_full_backward_hook(lambda *_: seen.clear())
    model(X).sum().backward()
    assert not seen


def last_norm(model):
    return [layer for layer in model.children() if isinstance(layer, nn.BatchNorm2d)][-1]


EDITS = {
    "new head": lambda model: setattr(model, "dense2", nn.Linear(256, 7)),
    "new activation": lambda model: setattr(model, "a2", nn.Tanh()),
    "no bias": lambda model: [setattr(layer, "bias", None) for layer in (model.conv2, model.dense1)],
    "padding": lambda model: setattr(model.conv2, "padding_mode", "circular"),
    "dilation": lambda model: setattr(model, "conv1", nn.Conv2d(1, model.conv1.out_channels, (1, 3), 1, (0, 3), 3)),
    "patched": lambda model: setattr(model.a1, "forward", torch.sin),
    "pruned": lambda model: prune.l1_unstructured(model.conv2, "weight", 0.5),
    "parametrized": lambda model: parametrizations.weight_norm(model.dense1),
    "cumulative norm": lambda model: setattr(last_norm(model), "momentum", None),
    "other momentum": lambda model: vars(last_norm(model)).update(momentum=0.5, eps=0.1),
    "resting norm": lambda model: last_norm(model).eval(),
    "two GRU layers": lambda model: hasattr(model, "gru") and setattr(model, "gru", nn.GRU(200, 3, 2, True, True)),
    "frozen": lambda model: model.freeze(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_layers_take_effect(name, edit, monkeypatch):
    def edited():
        model = pair(name)[0].train()
        edit(model)
        return observe(model)

    actual = edited()
    monkeypatch.setattr(stages, "suits_kernels", lambda *_: False)
    close(actual, edited())


def test_compile_and_trace(name, recwarn):
    model, baseline = pair(name)
    compiled = torch.compile(model, backend="eager", fullgraph=name == "CNN")  # torch does not compile a GRU
    traced = torch.jit.trace(model, X, check_trace=False)
    close([compiled(X), traced(X[:3])], [baseline(X), baseline(X[:3])])
    assert "rffm::" not in str(traced.inlined_graph)
    assert not [w for w in recwarn if w.category is torch.jit.TracerWarning and "/rffm/" in w.filename]


def test_export_and_onnx_with_any_batch(name):
    model, baseline = pair(name)
    program = torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert not any("rffm" in str(node.target) for node in program.graph.nodes)
    close(program.module()(X[:3]), baseline(X[:3]))
    pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    close(torch.onnx.export(program, verbose=False)(X[:3])[0], baseline(X[:3]))
