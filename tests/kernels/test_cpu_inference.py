"""An embedder's one C++ call computes what its modules do, and runs only where nothing could tell."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from rffm.apply import Embedder
from rffm.config import validate
from rffm.models.qwen3 import Qwen3CausalIQ
from rffm_kernels.cpu import launchers
from rffm_kernels.equivalence import TOLERANCES, error

ODD = {"layers": 2, "width": 37, "query_heads": 3, "kv_heads": 1, "head_width": 22, "feed_forward": 53, "patch_size": 5}
EVEN = {
    "layers": 1,
    "width": 64,
    "query_heads": 4,
    "kv_heads": 2,
    "head_width": 32,
    "feed_forward": 96,
    "patch_size": 4,
}


def embedder(sizes, samples, remove=True, backend="cpu"):
    torch.manual_seed(0)
    data = {"remove_carrier": remove, "remove_dc": remove}
    model = Qwen3CausalIQ(validate({"model": {"name": "qwen3_causal_iq", **sizes}, "data": data, "backend": backend}))
    for weight in model.parameters():
        nn.init.normal_(weight, *((1, 0.25) if weight.dim() == 1 else (0, weight.shape[1] ** -0.5)))
    return Embedder(model, samples).eval()


def windows(count, samples):
    """Noisy tones with a DC offset."""
    angles = torch.linspace(0.4, 2.9, count)[:, None] * torch.arange(samples)
    return (torch.stack([angles.cos() + 0.5, angles.sin() - 0.3], 1) + torch.randn(count, 2, samples) / 3)[:, None]


@pytest.fixture
def calls(monkeypatch):
    made, embed = [], launchers.embed
    monkeypatch.setattr(launchers, "embed", lambda *arguments: (made.append(1), embed(*arguments)))
    return made


@pytest.mark.parametrize(
    ("sizes", "count", "samples", "remove"),
    [(ODD, 1, 1, True), (ODD, 70, 63, True), (ODD, 3, 1403, False), (EVEN, 1, 256, True), (EVEN, 17, 100, True)],
    ids=["one sample", "many chunks", "long", "one window", "blocks span windows"],
)
def test_the_cpu_call_equals_float64(sizes, count, samples, remove, calls, threads):
    model, x = embedder(sizes, samples, remove), windows(count, samples)
    expected = embedder(sizes, samples, remove, "reference").double().outputs(x)
    threads(1)
    found = model.outputs(x)
    assert error(found, expected) <= TOLERANCES[torch.float32]
    threads(3)
    assert torch.equal(model.outputs(x), found)
    assert torch.equal(model.outputs(x[-1:]), found[-1:])
    assert len(calls) == 3


def test_a_cpu_window_is_not_touched_by_its_neighbours_nan(calls):
    model, x = embedder(ODD, 23), windows(5, 23)
    expected, x[2, 0, 1, 7] = model.outputs(x), math.nan
    expected[2] = math.nan
    assert_close(model.outputs(x), expected, rtol=0, atol=0, equal_nan=True)
    assert calls


def negate(module, inputs, output):
    return -output


def replace(parent, name, change):
    setattr(parent, name, change(getattr(parent, name)))


def narrow(mlp):
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = mlp.gate_proj.weight[:9], mlp.up_proj.weight[:9]
    mlp.down_proj.weight.data = mlp.down_proj.weight[:, :9].contiguous()


CHANGES = {
    "edit of .data": lambda e, layer: layer.mlp.up_proj.weight.data.mul_(2),
    "new .data": lambda e, layer: replace(layer.self_attn.k_norm.weight, "data", torch.neg),
    "strided weight": lambda e, layer: replace(layer.mlp.up_proj.weight, "data", lambda x: -x.T.contiguous().T),
    "narrower layer": lambda e, layer: narrow(layer.mlp),
    "wrapped linear": lambda e, layer: replace(layer.self_attn, "v_proj", lambda x: nn.Sequential(x, nn.Tanh())),
    "no bias": lambda e, layer: setattr(e.model.patch_projection, "bias", None),
    "eps": lambda e, layer: setattr(e.model.backbone.norm, "eps", 1.0),
    "hooked linear": lambda e, layer: layer.mlp.down_proj.register_forward_hook(negate),
    "hooked projection": lambda e, layer: e.model.patch_projection.register_forward_hook(negate),
    "hooked backbone": lambda e, layer: e.model.backbone.register_forward_hook(negate),
    "hooked patches": lambda e, layer: e.patches.register_forward_hook(negate),
    "patched method": lambda e, layer: replace(e.model, "tokens", lambda f: lambda *inputs: -f(*inputs)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_cpu_inference_follows_a_change_to_the_model(change, calls):
    model, x = embedder(ODD, 23), windows(2, 23)
    before = model.outputs(x)
    CHANGES[change](model, model.model.backbone.layers[1])
    assert_close(after := model.outputs(x), model(x).detach())
    assert error(after, before) > 1e-2
    assert len(calls) == 1 + (".data" in change)


def test_gradients_modes_and_other_back_ends_take_the_modules_on_a_cpu(calls):
    model, x = embedder(ODD, 23, backend="auto"), windows(2, 23)
    assert model(x).requires_grad
    with torch.no_grad():
        for context in FlopCounterMode(display=False), torch.autocast("cpu"):
            with context:
                model(x)
        torch.func.jvp(model, (x,), (x,))
    for other in embedder(ODD, 23, backend="reference"), copy.deepcopy(model).half():
        other.outputs(x)
    assert not calls
