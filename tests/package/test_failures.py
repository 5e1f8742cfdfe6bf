"""Failure artifacts, the replay, the baselines and the report."""

import json
import math
import re
import shutil
from unittest import mock

import matplotlib.image
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import rffm
from rffm.checkpoint import Checkpoint, checkpoints, read_stored, write_stored
from rffm.cli import app
from rffm.config.loading import MAX_BYTES
from rffm.objectives import linear
from rffm.pretrain import pictures, pretrain, replay
from rffm.report.curves import MOST_POINTS, curves_of, draw_curves
from tests.package.runs import Trap, before_step, rows, short, write_recordings
from tests.support import ragged_batch, toy_step


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.mark.parametrize(("at", "start"), [(2, 0), (8, 6)])
def test_a_failure_leaves_its_batch_and_sources_and_replays(at, start, tmp_path, monkeypatch):
    monkeypatch.setitem(rffm.OBJECTIVES, "trap", Trap)
    run, data = tmp_path / "run", write_recordings(tmp_path / "data")
    config = short(objective__name="trap", objective__options__at=at)
    for name in f"step-{at:08d}", f"step-{at:08d}-2":
        with pytest.raises(rffm.NonFiniteError, match=f"forward.* loss at step {at}.* rffm replay .*{name}$"):
            pretrain(config, run, data, quiet=True)
    facts = json.loads(((artifact := run / "failures" / name) / "failure.json").read_text())
    assert (facts["step"], facts["stage"], facts["tensor"]) == (at, "forward", "loss")
    patches = read_stored(artifact / "batch.safetensors")[1]["patches"]
    for stored, example in zip(patches, facts["examples"], strict=True):
        samples = rffm.open_recording(example["file"]).read(example["start"], example["samples"])
        expected = rffm.prepare_batch(samples[None], 4).patches[0]
        torch.testing.assert_close(stored[: len(expected)], expected)

    assert replay(artifact)[:2] == replay(artifact / "failure.json")[:2] == (start, at)
    moved = data.rename(tmp_path / "moved")
    assert f"at step {at} the forward check" in invoke("replay", run, moved)
    with pytest.raises(rffm.RffmError, match=r"not reproduced.*the loss is \d"):
        replay(run, [moved], ["objective.options.at=99"])
    (moved / "0.cu8").unlink()
    with pytest.raises(rffm.RffmError, match="not those that the run had"):
        replay(run, [moved])


def test_a_run_of_very_many_paths_starts_again_and_replays(tmp_path, monkeypatch):
    monkeypatch.setitem(rffm.OBJECTIVES, "trap", Trap)
    run, data = tmp_path / "run", write_recordings(tmp_path / ("long" * 50))
    paths = 50 * sorted(data.iterdir())  # as from a shell's pattern
    for _ in range(2):  # with no checkpoint, the second start compares its settings with config.yaml
        with pytest.raises(rffm.NonFiniteError):
            pretrain(short(objective__name="trap", objective__options__at=2), run, paths, quiet=True)
    assert (run / "config.yaml").stat().st_size > MAX_BYTES
    assert replay(run).step == 2


def test_a_failed_update_replays_and_reaches_no_checkpoint(tmp_path, monkeypatch):
    class Overflows(torch.optim.Adam):
        def step(self):
            super().step()
            if self.state[weight := self.param_groups[0]["params"][0]]["step"] == 6:
                weight.data.fill_(math.inf)

    monkeypatch.setitem(rffm.OPTIMIZERS, "overflows", lambda parameters, config: Overflows(parameters))
    with pytest.raises(rffm.NonFiniteError, match=r"update.*at step 6"):
        pretrain(short(optimizer__name="overflows"), tmp_path, quiet=True)
    assert all(x.isfinite().all() for path in checkpoints(tmp_path) for x in read_stored(path)[1].values())
    found = replay(tmp_path)
    assert (found.start, found.step, found.error.stage) == (5, 6, "update")


def test_bad_input_replays_from_the_stored_batch(tmp_path, monkeypatch):
    def over(self, steps, *arguments):
        for batch in map(self.at, steps):
            batch.patches[1, 2, 3] = math.nan
            yield batch

    with monkeypatch.context() as patch, pytest.raises(rffm.NonFiniteError, match="input"):
        patch.setattr(rffm.data.Batches, "over", over)
        pretrain(short(), tmp_path, quiet=True)
    assert replay(tmp_path).error.args == ("input", "patches")


def test_weights_that_went_bad_between_steps_are_not_saved():
    step = toy_step()
    step.task.head[0].bias.data[0] = math.nan
    with pytest.raises(rffm.RffmError, match=r"not saved, because head\.0\.bias"):
        Checkpoint.of(1, step.task, step.optimizer, short())


def test_an_artifact_that_cannot_be_written_hides_no_error(tmp_path):
    (tmp_path / "failures").touch()
    spoil = before_step(2, lambda trainer: trainer.task.head[0].bias.data.fill_(math.nan))
    with spoil, pytest.raises(rffm.NonFiniteError, match=r"parameters.*step 2, and .* could not be written"):
        pretrain(short(), tmp_path, quiet=True)
    with pytest.raises(rffm.RffmError, match="no failure artifact"):
        replay(tmp_path)


def test_the_linear_predictor_finds_tones_and_nothing_in_noise():
    task, generator = toy_step().task, torch.Generator().manual_seed(0)

    def loss(make):
        fitted_on, scored_on = (rffm.prepare_batch(make(), 4) for _ in range(2))
        return float(task.fit_linear_predictor(fitted_on)(scored_on))

    assert loss(lambda: torch.exp(6j * torch.rand(16, 1, generator=generator) * torch.arange(512))) < 0.05
    assert 0.97 < loss(lambda: torch.randn(16, 512, dtype=torch.complex64, generator=generator)) < 1.01


def test_the_linear_predictor_averages_out_the_noise_on_a_removed_carrier():
    """Short windows leave the taps little to go by. Gains alone score 0.57 here."""
    task, generator = toy_step().task, torch.Generator().manual_seed(0)

    def bursts():
        tones = torch.exp(6j * torch.rand(256, 1, generator=generator) * torch.arange(64))
        return rffm.prepare_batch(tones + 0.5 * torch.randn(256, 64, dtype=torch.complex64, generator=generator), 16)

    assert task.fit_linear_predictor(bursts())(bursts()) < 0.53


def test_the_linear_predictor_sees_no_later_or_masked_value():
    task, batch, other = toy_step().task, ragged_batch(), ragged_batch(fill=math.nan)
    predict = linear.fit_predictor(other, *task.targets(other))
    other.patches[:, 5:] *= -3
    assert torch.equal(predict(batch)[:, :5], predict(other)[:, :5])
    targets, counted = task.targets(batch)
    squares = linear.normalized(targets, counted).square().sum()
    assert squares / counted.sum() == pytest.approx(task.zero_predictor_loss(batch))


def test_a_run_shows_its_speed_and_fits_its_baselines_once(tmp_path, capsys, monkeypatch):
    calls, extrapolate = [], linear.extrapolate
    monkeypatch.setattr(linear, "extrapolate", lambda x: calls.append(x) or extrapolate(x))
    pretrain(short(train__validate_every=2), tmp_path)
    assert re.search(r"step 10/10  loss .* tokens/s .* samples/s .* FLOP/s  0:00:00 left\n", capsys.readouterr().out)
    assert len(calls) == 2
    assert len({row["linear_predictor_loss"] for row in rows(tmp_path, "validation_loss")}) == 1
    row = rows(tmp_path)[-1]
    per_step = [row[f"{name}_per_second"] / row["steps_per_second"] for name in ("tokens", "samples")]
    assert per_step == pytest.approx([3 * 9, 3 * 9 * 4], rel=0.01)


@pytest.mark.parametrize("spike", [2, 1e30])
def test_a_long_curve_is_thinned_and_shows_a_spike_without_going_flat(spike):
    curves = curves_of({"step": step, "loss": spike if step == 1234 else 1.0} for step in range(1, 5000))
    axes = draw_curves(curves, "long").axes[0]
    assert len(axes.lines[0].get_xdata()) == MOST_POINTS
    assert 2 < axes.get_ylim()[1] <= 3


def test_the_report_draws_curves_and_predictions(tmp_path):
    run, data = tmp_path / "run", write_recordings(tmp_path / "data")
    pretrain(short(), run, data, quiet=True)
    assert invoke("report", run).count("wrote") == 2
    for name in "curves", "predictions":
        assert np.std(matplotlib.image.imread(run / "report" / f"{name}.png")[..., :3]) > 0.05
    shutil.rmtree(data)
    with pytest.raises(rffm.RecordingError, match="predictions need the recordings"):
        invoke("report", run, "--out", tmp_path)
    assert (tmp_path / "curves.png").exists()
    with pytest.raises(rffm.RffmError, match=r"metrics\.jsonl could not be read"):
        invoke("report", tmp_path)


def test_the_report_of_a_gpus_run_needs_no_gpu_and_notices_other_recordings(tmp_path, monkeypatch):
    run, data, titles = tmp_path / "run", write_recordings(tmp_path / "data"), []
    header, tensors = read_stored(path := pretrain(short(train__steps=1), run, data, quiet=True).checkpoint)
    header["config"] |= {"device": "cuda", "backend": "triton"}
    write_stored(path, tensors, header)
    monkeypatch.setattr(pictures, "draw_predictions", lambda *arguments: titles.append(arguments[-1]))
    monkeypatch.setattr(pictures, "open_data", mock.Mock(wraps=pictures.open_data))
    pictures._predictions(run, [])
    (data / "1.cu8").unlink()
    pictures._predictions(run, [])
    assert pictures.open_data.call_args.args[1].backend == "auto"  # the tests' interpreter would let triton pass
    assert [("held-out" in title, "not the run's" in title) for title in titles] == [(True, False), (False, True)]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_step_that_was_queued_behind_a_failed_one_updates_nothing(optimizer, monkeypatch):
    monkeypatch.setitem(rffm.OPTIMIZERS, "sgd", lambda parameters, config: torch.optim.SGD(parameters, 0.1))
    step, twin, bad = toy_step(optimizer__name=optimizer), toy_step(optimizer__name=optimizer), ragged_batch()
    bad.patches[0, 0, 0] = math.nan
    first = step.submit(ragged_batch())
    failed = step.submit(bad, after=first)
    last = step.submit(ragged_batch(2), after=step.submit(ragged_batch(1), after=failed))
    assert first.result() == twin(ragged_batch())
    with pytest.raises(rffm.NonFiniteError, match="input"):
        failed.result()
    with pytest.raises(rffm.RffmError, match="an earlier one had failed"):
        last.result()
    assert step(ragged_batch(3)) == twin(ragged_batch(3))
    torch.testing.assert_close(step.task.state_dict(), twin.task.state_dict(), rtol=0, atol=0)


def test_the_run_queues_a_step_before_it_reads_the_last_and_leaves_torchs_generator_alone(tmp_path):
    read, state = [], torch.get_rng_state()
    with before_step(3, lambda trainer: read.append(trainer.done)):
        pretrain(short(), tmp_path, quiet=True)
    assert read == [1]
    assert torch.equal(torch.get_rng_state(), state)
