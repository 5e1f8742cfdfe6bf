import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

import rffm
from rffm_kernels.variants import Variant
from tests.support import BACKENDS, GPU, device_of, needs_triton, ragged_batch, relative_error, toy_config

each_model = pytest.mark.parametrize("preset", ["mini", "tiny"])
each_mode = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


@pytest.mark.parametrize(("preset", "millions"), [("mini", 0.8), ("small", 25.3), ("base", 441)])
def test_preset_sizes(preset, millions):
    config = rffm.load_config(preset)
    with torch.device("meta"):
        task = rffm.NextPatchPredictionTask(rffm.MODELS[config.model.name](config), config)
    assert sum(parameter.numel() for parameter in task.parameters()) / 1e6 == pytest.approx(millions, rel=0.005)


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param(Variant("triton"), marks=needs_triton, id="fused")])
def test_small_equals_hugging_face(backend, device):
    """The C++ runs all 16 layers. Triton is slow in its interpreter, so the others run two, or one unfused."""
    from bench.baseline import qwen3_model

    layers = {"cpu": 16, "triton": 1}.get(backend, 2)
    config = rffm.load_config("small", [f"device={device}", f"model.layers={layers}"])
    model = rffm.build_task(config).model
    model.backbone.backend = backend
    with torch.no_grad():
        for gain in (parameter for parameter in model.backbone.parameters() if parameter.dim() == 1):
            gain.uniform_(0.5, 1.5)
    theirs = qwen3_model(config.model).to(device)
    theirs.load_state_dict(model.backbone.state_dict())  # strict: the same keys and shapes

    batch = ragged_batch(patches=7, patch_size=16, device=device)
    hidden, prefix_length, mask = model(batch)
    expected = theirs(inputs_embeds=model.embed(batch), attention_mask=mask).last_hidden_state
    assert prefix_length == 3
    assert relative_error(hidden[mask], expected[mask]) < 1e-4
    assert not hidden[~mask].any()

    direction = torch.randn_like(hidden[mask])
    names = [name for name, _ in theirs.named_parameters()]
    gradients = (
        torch.autograd.grad(
            states[mask], [model.patch_projection.weight, *map(backbone.get_parameter, names)], direction
        )
        for states, backbone in [(hidden, model.backbone), (expected, theirs)]
    )
    assert max(relative_error(a, b) for a, b in zip(*gradients, strict=True)) < 1e-4


@each_model
@each_mode
def test_a_later_sample_changes_no_earlier_state(preset, training, backend, device):
    model = rffm.build_task(toy_config(backend, preset)).model.train(training)
    samples = torch.randn(2, 36, dtype=torch.complex64)
    changed = samples.clone()
    changed[:, 21] = 1000  # in patch 5
    with torch.set_grad_enabled(training):
        before, after = (model(rffm.prepare_batch(x, 4).to(device)).hidden_states for x in (samples, changed))
    assert torch.equal(before[:, : 3 + 5], after[:, : 3 + 5])
    assert (before[:, 3 + 5 :] != after[:, 3 + 5 :]).any(-1).all()


@each_model
@each_mode
@pytest.mark.parametrize("fill", [math.nan, -math.inf])
def test_masked_values_change_nothing(preset, training, fill, backend, device):
    task = rffm.build_task(toy_config(backend, preset)).train(training)

    def everything(batch):
        with torch.set_grad_enabled(training):
            output = task(batch)
        return output, torch.autograd.grad(output.loss, list(task.parameters())) if training else ()

    assert_close(
        everything(ragged_batch(device=device, fill=fill)), everything(ragged_batch(device=device)), rtol=0, atol=0
    )


@each_model
def test_eval_mode_gives_the_same_states(preset):
    model, batch = rffm.build_task(toy_config(preset=preset)).model, ragged_batch()
    trained = model(batch)
    with torch.inference_mode():
        assert_close(model.eval()(batch), trained)
    assert not trained.hidden_states[~trained.mask].any()


@each_model
def test_examples_do_not_meet(preset):
    model, batch = rffm.build_task(toy_config(preset=preset)).model, ragged_batch()
    assert_close(torch.cat([model(example).hidden_states for example in batch.split(1)]), model(batch).hidden_states)


@each_model
def test_each_known_field_counts_and_zero_hertz_is_known(preset):
    model, batch = rffm.build_task(toy_config(preset=preset)).model, ragged_batch()
    states = [model(batch).hidden_states[0, -1]]
    for field in range(3):
        zeroed = dataclasses.replace(batch, metadata=batch.metadata.index_fill(1, torch.tensor(field), 0))
        hidden = dataclasses.replace(batch, metadata_mask=batch.metadata_mask.index_fill(1, torch.tensor(field), False))
        states += [model(other).hidden_states[0, -1] for other in (zeroed, hidden)]
    assert torch.pdist(torch.stack(states)).min() > 1e-4


@each_model
def test_a_batch_with_nothing_valid_gives_zeros(preset, backend, device):
    batch = ragged_batch(device=device)
    empty = rffm.PatchBatch(batch.metadata, batch.metadata_mask & False, batch.patches, batch.element_mask & False)
    output = rffm.build_task(toy_config(backend, preset))(empty)
    assert not output.outputs["hidden_states"].any()
    assert (output.loss, output.target_patches) == (0, 0)


def test_the_loss_by_hand(backend, device):
    task, batch = rffm.build_task(toy_config(backend)), ragged_batch(device=device)
    predictions = task.head(task.model(batch).hidden_states[:, 3:])
    errors, targets = [], 0
    for example in range(3):
        for i in range(8):
            valid = batch.element_mask[example, i + 1]
            if valid.any() and batch.element_mask[example, i].any():
                target = batch.patches[example, i + 1][valid]
                target = (target - target.mean()) / (target.var(correction=0) + 1e-6).sqrt()
                errors.append((predictions[example, i][valid] - target) ** 2)
                targets += 1
    output = task(batch)
    assert_close(output.loss, torch.cat(errors).mean())
    assert output.target_patches == targets == 8 + 6 + 3
    assert float(task.zero_predictor_loss(batch)) == pytest.approx(1, abs=1e-4)


def test_tiny_is_pytorchs_encoder():
    model, batch = rffm.build_task(toy_config(preset="tiny")).model, ragged_batch().split(1)[1]
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", batch_first=True)
    (stock := torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)).load_state_dict(
        model.backbone.state_dict()
    )
    hidden, _, mask = model(batch)
    assert_close(hidden[mask], stock(model.embed(batch), torch.ones(12, 12, dtype=torch.bool).triu(1), ~mask)[mask])


@needs_triton
def test_a_hook_may_change_the_stream_between_fused_layers():
    model, states = rffm.build_task(toy_config("triton", model__layers=2)).model, []
    model.backbone.layers[0].register_forward_hook(
        lambda *call: call[2]._replace(residual=call[2].value() * 8, update=None)
    )
    for backend in Variant("triton"), "reference":
        model.backbone.backend = backend
        states.append(model(ragged_batch(device=device_of("triton"))).hidden_states)
    assert relative_error(*states) < 1e-4


def test_the_seed_alone_gives_the_weights():
    state = torch.get_rng_state()
    first, again, other = (rffm.build_task(toy_config(seed=seed)).head[0].weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_batch_that_does_not_fit_the_model_is_refused():
    with pytest.raises(rffm.RffmError, match=r"model\.patch_size is 4"):
        rffm.build_task(toy_config())(ragged_batch(patch_size=8))
    with pytest.raises(rffm.RffmError, match=r"model\.max_positions is 64"):
        rffm.build_task(toy_config(preset="tiny"))(ragged_batch(patches=62))


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("patches", lambda x: x[..., :7]),
        ("patches", lambda x: x.numpy()),
        ("patches", lambda x: x.to(torch.complex64)),
        ("element_mask", lambda x: x.float()),
        ("element_mask", lambda x: x.any(-1)),
        ("metadata", lambda x: x[:, :2]),
    ],
)
def test_a_malformed_batch_is_refused(field, spoil):
    batch = ragged_batch()
    with pytest.raises(rffm.RffmError, match=f"^{field} must"):
        dataclasses.replace(batch, **{field: spoil(getattr(batch, field))})


@pytest.mark.skipif(GPU, reason="this machine has a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(rffm.ConfigError, match="device: cuda was asked for"):
        rffm.build_task(toy_config(device="cuda"))


def test_no_token_is_dropped_after_a_mask_is_edited():
    model, batch = rffm.build_task(toy_config()).model, ragged_batch()
    batch.element_mask[0, 4:] = False
    assert_close(model(batch), model(dataclasses.replace(batch)))
    batch.element_mask[:] = True
    assert_close(model(batch), model(dataclasses.replace(batch)))
