"""Each private API of torch still does what we use it for."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

from rffm_kernels import torch_internals as internals
from tests.support import GPU, ROOT

X = torch.ones(2)


def test_no_other_module_uses_a_private_api():
    private = re.compile(r"(?<!\")torch(\.\w+)*\._[a-zA-Z]|\._\w+_hooks|\._version\b")
    sources = [*(ROOT / "rffm").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["torch_internals.py"]


class Probe(nn.Module):
    def forward(self, x):
        return x * (1 + internals.is_traced() + 2 * internals.is_transformed() + 4 * internals.has_dispatch_mode())


@pytest.mark.filterwarnings("ignore")  # the tracer sees that its graph differs
def test_tracers_transforms_and_modes_are_told_apart():
    class Traced(nn.Module):
        def forward(self, x):
            return x * (1 + internals.is_traced())

    for record in torch.jit.trace, lambda m, x: torch.export.export(m, (x,)).module(), lambda m, x: make_fx(m)(x):
        assert record(Traced(), X)(X)[0] == 2
    assert torch.compile(Traced(), backend="eager", fullgraph=True)(X)[0] == Probe()(X)[0] == 1
    assert torch.func.vmap(Probe())(X)[0] == 3
    with torch.autograd.forward_ad.dual_level():
        assert Probe()(X)[0] == 3
    with FlopCounterMode(display=False):
        assert Probe()(X)[0] == 5


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hooked_module_is_not_stock(kind):
    layer = nn.Linear(2, 2)
    own, every = getattr(layer, f"register_{kind}_hook"), getattr(nn.modules.module, f"register_module_{kind}_hook")
    for register in own, every:
        assert internals.is_stock(layer, nn.Linear, in_features=2)
        with register(print):
            assert not internals.is_stock(layer, nn.Linear)


def test_an_altered_module_is_not_stock():
    class Quantized(torch.Tensor):
        pass

    patched, quantized, sparse = (nn.Linear(2, 2) for _ in range(3))
    patched.forward = torch.sin
    quantized.weight = nn.Parameter(torch.ones(2, 2).as_subclass(Quantized))
    sparse.weight = nn.Parameter(torch.ones(2, 2).to_sparse())
    assert not any(internals.is_stock(layer, nn.Linear) for layer in (patched, quantized, sparse, nn.LazyLinear(2)))
    assert not internals.is_stock(nn.Linear(2, 2), nn.Linear, bias=None)


def test_members_and_modes_of_modules():
    model = nn.Sequential(layer := nn.Linear(2, 2, bias=False)).eval()
    layer.register_module("absent", None)
    assert internals.member(model, "0") is layer and internals.member(layer, "weight") is layer.weight
    assert (internals.member(layer, "bias"), internals.member(layer, "in_features")) == (None, 2)
    assert not internals.any_training(model)
    layer.train()
    assert internals.any_training(model)


def test_tensors():
    x, seen = torch.ones(2, requires_grad=True), []
    assert internals.any_requires_grad(1, [X, x]) and not internals.any_requires_grad(1, None, [X])
    assert not internals.has_gradient_hooks(x)
    x.register_hook(lambda gradient: seen.append(internals.is_batched(gradient)))
    assert internals.has_gradient_hooks(x)
    torch.autograd.grad(2 * x, x, X), torch.autograd.grad(2 * x, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]
    assert internals.version_of(y := torch.ones(2)) < internals.version_of(y.add_(1))
    with torch.inference_mode():
        assert internals.version_of(torch.ones(2)) == 0
    with pytest.raises(RuntimeError, match="as told"):
        internals.assert_async(torch.tensor(False), "as told")
    assert internals.tree_leaves(internals.tree_map_only(torch.Tensor, len, {"a": (X, "b")})) == [2, "b"]
    assert issubclass(nn.SyncBatchNorm, internals.BatchNorm)


def test_optimizers(recwarn):
    optimizer = torch.optim.SGD([nn.Parameter(X.clone())])
    for register in optimizer.register_step_pre_hook, register_optimizer_step_post_hook:
        assert not internals.has_step_hooks(optimizer)
        with register(print):
            assert internals.has_step_hooks(optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    internals.mark_stepped(optimizer)
    scheduler.step()
    assert not recwarn


def test_the_compiler():
    def step(x):
        return torch.autograd.grad(x.square().sum(), x)[0]

    def backend(graph, inputs):
        static.extend(str(node.meta.get("tensor_dict")) for node in graph.graph.nodes)
        return graph

    x, static = torch.ones(2, requires_grad=True), []
    with pytest.raises(internals.compile_error()):
        torch.compile(step, backend="eager", fullgraph=True)(x)
    internals.mark_static_address(x)
    with internals.dynamo_config(trace_autograd_ops=True):
        assert torch.compile(step, backend=backend, fullgraph=True)(x)[0] == 2
    assert "static" in "".join(static)


def test_inductor_is_told_of_an_op_on_an_older_torch(monkeypatch):
    from torch._inductor import lowering

    monkeypatch.setattr(torch, "__version__", "2.11")
    internals.register_inductor_fallback.__wrapped__(op := torch.ops.rffm._copy.default)
    assert op in lowering.fallbacks


def test_the_default_store():
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    try:
        before = store.num_keys()
        internals.default_store().set("key", "value")
        assert store.num_keys() == before + 1
    finally:
        dist.destroy_process_group()


def test_gpu_sleep(monkeypatch):
    if not GPU:
        monkeypatch.setattr(torch._C, "_cuda_sleep", (asked := []).append, raising=False)
    internals.gpu_sleep(1000)
    assert GPU or asked == [1000]
