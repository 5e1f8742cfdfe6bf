"""The contrastive objective, its views and its corpus."""

import dataclasses

import numpy as np
import pytest
import torch

import rffm
from rffm import signals
from rffm.config.impairments import Impairments
from rffm.data import open_data
from rffm.pretrain import pretrain
from rffm.pretrain.pictures import draw_report
from tests.package import ranked
from tests.package.runs import SHORT, arguments, assert_same_end, on_ranks, write_recordings
from tests.support import toy_config

PRESET = "mini-contrastive"
GROUPS = {"data__batch_size": 5, "objective__group": 2, "optimizer__eps": 1e-5}  # groups of 2, 2 and 1
CLEAN = {f"data__augment__{name}": "null" for name in Impairments.model_fields}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("contrastive") / "data", (80, 20, 31, 50, 12, 27))


def step_and_batch(data, **changes):
    config = toy_config(preset=PRESET, **GROUPS | changes)
    return rffm.build_step(rffm.build_task(config), config), open_data([data], config)[0].at(1)


def test_the_loss_adds_info_nce_within_each_group(data):
    step, batch = step_and_batch(data, objective__options__temperature=0.5, objective__options__weight=2)
    task, rows = step.task, range(len(batch))
    plain = rffm.NextPatchPredictionTask.forward(task, batch)
    states = [x[valid] for x, valid in zip(plain.outputs["hidden_states"][:, 3:], batch.patch_mask, strict=True)]
    z = [task.projector(torch.cat([x.mean(0), (x.var(0, correction=0) + 1e-6).sqrt()])) for x in states]
    scores = [[(torch.cosine_similarity(a, b, 0) / 0.5).exp() for b in z] for a in z]
    losses = [-(scores[i][i ^ 1] / sum(scores[i][j] for j in rows if j != i and j // 4 == i // 4)).log() for i in rows]
    targets = task.targets(batch)[1].sum((1, 2))
    assert len(set(targets.tolist())) > 1
    expected = plain.loss + 2 * (torch.stack(losses) * targets).sum() / targets.sum()
    torch.testing.assert_close(task(batch).loss, expected)


def test_an_empty_view_adds_nothing_and_an_odd_row_is_refused(data):
    step, batch = step_and_batch(data)
    mask = batch.element_mask.clone()
    mask[0] = mask[8:] = False
    assert np.isfinite(step(dataclasses.replace(batch, element_mask=mask)).gradient_norm)
    with pytest.raises(rffm.RffmError, match="two rows for each example"):
        step.task(batch.split(1)[0])
    with pytest.raises(rffm.ConfigError, match="mini-contrastive"):
        rffm.build_task(toy_config(objective__name="contrastive"))


@pytest.mark.parametrize("changes", [{"train__micro_batch_tokens": 1}, {"compile": True}], ids=str)
def test_micro_batches_and_one_compiled_graph_give_the_same_step(changes, data, monkeypatch):
    graphs, compile = [], torch.compile
    rffm.optim.step._graphs.cache_clear()
    monkeypatch.setattr(torch, "compile", lambda f, **x: compile(f, backend=lambda g, *_: graphs.append(g) or g, **x))
    (step, batch), (whole, _) = step_and_batch(data, **changes), step_and_batch(data)
    try:
        assert step(batch) == pytest.approx(whole(batch), rel=1e-5)
    finally:
        rffm.optim.step._graphs.cache_clear()
    torch.testing.assert_close(step.task.state_dict(), whole.task.state_dict(), rtol=1e-3, atol=2e-6)
    assert (len(graphs), len(step.micro_batches(batch))) == ((1, 1) if "compile" in changes else (0, 3))


def test_a_run_on_two_ranks_is_that_of_one_process_and_has_a_report(data, tmp_path):
    pretrain(toy_config(preset=PRESET, **SHORT | GROUPS), tmp_path / "alone", data, quiet=True)
    command = arguments(tmp_path / "ranks", data, f"--config={PRESET}", **GROUPS)
    codes, logs = on_ranks(2, tmp_path, ranked.command, command)
    assert codes == [0, 0], logs
    assert_same_end(tmp_path / "ranks", tmp_path / "alone", rtol=1e-3, atol=2e-5)
    assert [x.name for x in draw_report(tmp_path / "alone", tmp_path)] == ["curves.png", "predictions.png"]
    assert [x.name for x in draw_report(tmp_path / "alone", tmp_path, [tmp_path / "ranks"])] == ["runs.png"]


def test_views_are_the_halves_of_a_window_under_their_own_impairments(tmp_path):
    samples = np.exp(2j * np.pi * np.random.default_rng(0).random(50)).astype("c8")  # shorter than two toy windows
    samples.tofile(tmp_path / "short.cf32")
    bare = CLEAN | {"data__remove_carrier": "false", "data__remove_dc": "false", "data__validation_share": 0}
    config = toy_config(preset=PRESET, **bare | {"data__augment__phase_deg": [-180, 180]})
    batch = open_data([tmp_path], config)[0].at(1)
    assert batch.element_mask.sum((1, 2)).tolist() == [50] * 6
    views = torch.view_as_complex(batch.patches.reshape(3, 2, -1, 2))[..., :25].numpy()
    turns = views / samples.reshape(2, 25)
    np.testing.assert_allclose(turns, np.broadcast_to(turns[..., :1], turns.shape), atol=1e-4)
    assert len(np.unique(np.angle(turns[..., 0]).round(2))) == 6


def test_a_generated_example_does_not_depend_on_its_batch():
    training, _ = open_data([], toy_config(preset=PRESET, data__batch_size=8))
    whole = training.at(3).patches
    for row in range(8):
        torch.testing.assert_close(training.at(3, examples=slice(row, row + 1)).patches, whole[2 * row : 2 * row + 2])


def test_pulse_keyed_devices_keep_their_timing_and_differ_from_each_other():
    power = signals.generate_pulses(torch.arange(64), 16384).square().sum(1)
    keyed = power[power.amin(1) < 0.1] > 0.25  # the rest are FSK
    assert 32 < len(keyed) < 56
    edges = keyed.diff().float()
    first, second = (half.sum(1).log() for half in edges.chunk(2, dim=1))
    assert (first - second).abs().median() < first.std() / 5


def test_the_adc_clips_and_rounds_to_eight_bits():
    ramp, seeds = torch.linspace(-1, 1, 4096).expand(1, 2, -1), torch.arange(1)
    clipped, faint = (signals.impair(ramp, seeds, Impairments(adc_headroom_db=x)) for x in (-6.0206, 36))
    assert (len(clipped.unique()), float(clipped.max())) == (256, pytest.approx(0.5, abs=0.01))
    assert len(faint.unique()) == 6  # 128 levels, 36 dB down, are just over 2 on each side
