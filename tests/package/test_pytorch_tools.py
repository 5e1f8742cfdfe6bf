"""The tools that PyTorch users bring to a model work on ours."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import rffm
from rffm.apply import Card, Classifier
from rffm_kernels import cpu
from tests.support import ragged_batch, relative_error, toy_config

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
X = torch.randn(3, 1, 2, 24, generator=torch.Generator().manual_seed(0))


def qwen3(backend="cpu", **changes):
    return rffm.build_task(toy_config(backend, model__layers=2, **changes)).model


def classifier(kind, backend="auto"):
    torch.manual_seed(0)
    architecture = kind if kind in ("cnn", "cldnn") else toy_config(preset=kind).model
    model = Classifier(
        Card(architecture=architecture, input_samples=24, labels=("a", "b"), label_name="Label"), backend
    )
    for layer in model.head.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()  # a new head on a backbone is zero
    return model.eval()


def states_and_gradients(model):
    states = model(ragged_batch()).hidden_states
    return states, torch.autograd.grad(states.sin().sum(), [x for x in model.parameters() if x.requires_grad])


@pytest.mark.parametrize(("targets", "adapters"), [(["q_proj", "v_proj"], 2 * 2), ("all-linear", 2 * 7 + 1)])
def test_lora_trains_every_adapter_and_merges_into_the_fused_model(targets, adapters):
    import peft

    config = toy_config(model__layers=2, optimizer__learning_rate=0.05)
    task, batch = rffm.build_task(config), ragged_batch()
    before = task.model(batch).hidden_states
    adapted = peft.get_peft_model(task.model, peft.LoraConfig(r=2, target_modules=targets))
    rffm.build_step(task, config)(batch)
    assert [bool(x.any()) for name, x in adapted.named_parameters() if "lora_B" in name] == [True] * adapters
    after = adapted(batch).hidden_states
    assert relative_error(after, before) > 0.01
    assert relative_error(adapted.merge_and_unload()(batch).hidden_states, after) < 1e-4


def test_recomputation_repeats_an_adapters_dropout():
    def gradients(recompute):
        model = qwen3("reference", device="cpu", model__recompute=recompute)
        mlp = model.backbone.layers[0].mlp
        mlp.up_proj = nn.Sequential(nn.Dropout(), mlp.up_proj)
        torch.manual_seed(0)
        return states_and_gradients(model)

    assert_close(gradients(True), gradients(False))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["cnn", "cldnn", "mini", "tiny"])
def test_dynamic_quantization(kind):
    model = classifier(kind)
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not any(type(layer) is nn.Linear for layer in quantized.modules())
    assert 0 < relative_error(quantized.outputs(X), model.outputs(X)) < 0.1


def test_a_hook_on_any_module_sees_its_input_and_output_and_changes_nothing():
    model, seen = qwen3(), []
    expected = states_and_gradients(model)
    for module in *list(model.backbone.layers[0].modules())[1:], model.backbone.norm:
        with module.register_forward_hook(lambda module, inputs, output: seen.append((inputs, output))):
            assert_close(states_and_gradients(model), expected, rtol=1e-4, atol=1e-4)
        inputs, output = seen.pop()
        assert not seen and len(output) == ragged_batch().valid_tokens
        assert_close(output, module(*inputs))


@pytest.mark.parametrize(("name", "last"), [("self_attn", "o_proj"), ("mlp", "down_proj")])
def test_a_hook_may_replace_a_modules_output(name, last):
    hooked, zeroed = qwen3(), qwen3()
    hooked.backbone.layers[1].get_submodule(name).register_forward_hook(lambda *call: 0 * call[2])
    nn.init.zeros_(zeroed.backbone.layers[1].get_submodule(f"{name}.{last}").weight)
    assert_close(hooked(ragged_batch()), zeroed(ragged_batch()))


def test_a_hook_on_the_tiny_models_attention_runs():
    model, seen = rffm.build_task(toy_config(preset="tiny")).model, []
    expected = model(ragged_batch())
    model.backbone.layers[0].self_attn.register_forward_hook(lambda *_: seen.append(1))
    with torch.no_grad():
        assert_close([model(ragged_batch()), model.eval()(ragged_batch())], [expected] * 2)
    assert len(seen) == 2


EDITS = {
    "bias": lambda layer: setattr(layer.self_attn.v_proj, "bias", nn.Parameter(torch.ones(64))),
    "eps": lambda layer: setattr(layer.self_attn.k_norm, "eps", 1.0),
    "other norm": lambda layer: setattr(layer, "input_layernorm", nn.LayerNorm(32)),
    "no mlp": lambda layer: setattr(layer, "mlp", nn.Identity()),
    "patched": lambda layer: setattr(layer.mlp, "forward", torch.sin),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_module_takes_effect(edit):
    model = qwen3(model__kv_heads=2)
    before = model(ragged_batch()).hidden_states
    edit(model.backbone.layers[0])
    assert relative_error(model(ragged_batch()).hidden_states, before) > 1e-3


def test_fsdp_by_layer_with_a_bf16_policy():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = qwen3()
    expected, gradients = states_and_gradients(model)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, policy = dist.init_device_mesh("cpu", (1,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in *model.backbone.layers, model:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        states = model(ragged_batch()).hidden_states
        states.float().sin().sum().backward()
        found = [x.grad.full_tensor() for x in model.parameters()]
    finally:
        dist.destroy_process_group()
    assert states.dtype == torch.bfloat16
    assert max(map(relative_error, [states, *found], [expected, *gradients])) < 0.1


TRACERS = {
    "export": lambda model, *x: torch.export.export(model, x).module(),
    "jit.trace": lambda model, *x: torch.jit.trace(model, x, check_trace=False),
    "make_fx": lambda model, *x: make_fx(model)(*x),
}
each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


@each_tracer
@pytest.mark.parametrize("kind", ["cnn", "mini"])
def test_a_traced_classifier_keeps_its_preparation_and_has_gradients(kind, trace):
    model = classifier(kind)
    traced, other = trace(model, X), (300 * X.flip(3)).requires_grad_()
    assert "rffm::" not in str(getattr(traced, "inlined_graph", "")) and "ops.rffm" not in traced.code
    actual, expected = traced(other), model(other)
    assert relative_error(actual, expected) < 1e-4
    assert relative_error(*(torch.autograd.grad(y.sin().sum(), other)[0] for y in (actual, expected))) < 1e-3


@each_tracer
def test_a_traced_backbone_serves_any_mask(trace):
    backbone, mask = qwen3().backbone, ragged_batch().token_mask
    tokens = torch.randn(*mask.shape, 32)
    traced, tokens = trace(backbone, tokens, ~mask), tokens.masked_fill(~mask[..., None], torch.nan)
    assert_close(traced(tokens, mask), backbone(tokens, mask))


@pytest.mark.parametrize("preset", ["mini", "tiny"])
def test_forward_mode_and_second_derivatives_on_the_reference(preset):
    task, batch = rffm.build_task(toy_config("reference", preset, device="cpu")).double(), ragged_batch()

    def loss(weight):
        return torch.func.functional_call(task, {"model.patch_projection.weight": weight}, (batch,)).loss

    weight = (task.model.patch_projection.weight.detach().clone().requires_grad_(),)
    assert torch.autograd.gradcheck(loss, weight, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, weight, fast_mode=True)


def test_per_example_gradients_by_torch_func():
    model = classifier("mini")
    found = torch.func.vmap(torch.func.grad(lambda x: model(x[None]).sum()))(X)
    x = X.clone().requires_grad_()
    assert relative_error(found, torch.autograd.grad(model(x).sum(), x)[0]) < 1e-3


@pytest.mark.parametrize("kind", ["cnn", "mini"])
def test_a_classifier_on_the_reference_calls_no_kernel_and_takes_complex_examples(kind, monkeypatch):
    expected = classifier(kind)(x := X.repeat(6, 1, 1, 1))
    monkeypatch.setattr(cpu, "_library", None)
    assert relative_error(classifier(kind, "reference")(torch.complex(x[:, 0, 0], x[:, 0, 1]).numpy()), expected) < 1e-4


def test_a_copy_and_a_model_on_meta():
    model = qwen3()
    with torch.device("meta"):
        empty = rffm.MODELS["qwen3_causal_iq"](toy_config(model__layers=2))
    assert all(x.is_meta for x in empty.parameters())
    empty.load_state_dict(copy.deepcopy(model).state_dict(), assign=True)
    assert_close(empty(ragged_batch()), model(ragged_batch()), rtol=0, atol=0)
