"""The memory plan for each card. tests/on_mock_cuda.py holds its estimate against torch's allocator."""

from types import SimpleNamespace

import pytest
import torch

import rffm
from bench.mock_cuda import CARDS
from rffm.models import Qwen3CausalIQ
from rffm.optim.memory import apply_plan, plan_memory
from rffm.runtime import Runtime
from tests.support import needs_triton

pytestmark = needs_triton
SMALL_BATCH = 256 * 259


@pytest.fixture
def on_card(monkeypatch):
    def prepare(name, preset, *settings, backend="triton"):
        card, config = CARDS[name], rffm.load_config(preset, settings)
        properties = SimpleNamespace(name=name, total_memory=card.mib << 20)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        dtype, backend = (torch.bfloat16, backend) if card.arch >= 80 else (torch.float32, "reference")
        with torch.device("meta"):
            return Qwen3CausalIQ(config), Runtime(torch.device("cuda"), dtype, True, backend, "", config)

    return prepare


@pytest.mark.parametrize(("card", "spare_memory"), [("H100", True), ("A100-40GB", True), ("4080", False)])
def test_small_is_not_split_and_keeps_more_only_where_that_fits_too(card, spare_memory, on_card):
    model, runtime = on_card(card, "small")
    plan = plan_memory(model, runtime)
    assert plan.micro_batch_tokens >= SMALL_BATCH
    assert apply_plan(plan, model, runtime).compile
    assert (model.backbone.spare_memory, model.backbone.recompute) == (spare_memory, False)


def test_the_plan_is_for_the_kernels_that_will_run(on_card):
    assert plan_memory(*on_card("4080", "small", backend="reference")).micro_batch_tokens < SMALL_BATCH / 2
    model, runtime = on_card("4080", "small")
    for layer in model.backbone.layers:  # as an adapter does, a hook makes the layer run its modules
        layer.mlp.up_proj.register_forward_hook(lambda *_: None)
    assert plan_memory(model, runtime).micro_batch_tokens < SMALL_BATCH / 2


def test_a_ranks_slice_is_what_has_to_fit(on_card):
    assert plan_memory(*on_card("4080", "small"), ranks=4).spare_memory


def test_layers_are_recomputed_where_one_example_does_not_fit(on_card, caplog):
    model, runtime = on_card("T4", "base")
    plan = plan_memory(model, runtime)
    assert plan.micro_batch_tokens >= 1027
    assert not apply_plan(plan, model, runtime).compile
    assert model.backbone.recompute
    assert "Recomputing each layer" in caplog.text


@pytest.mark.parametrize(
    ("card", "settings", "advice"), [("3060", [], "a smaller model"), ("T4", ["compile=true"], "needs compile set to")]
)
def test_what_cannot_fit_is_refused_unless_the_user_gives_a_size(card, settings, advice, on_card):
    with pytest.raises(rffm.ConfigError, match=rf"1,027 tokens needs about .* GB, and {card} has .*{advice}"):
        plan_memory(*on_card(card, "base", *settings))
    assert plan_memory(*on_card(card, "base", *settings, "train.micro_batch_tokens=9")) == (9, False, False)
