import contextlib
import json
import os
import re
import shutil
import signal as signal_numbers
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.signal import resample_poly
from torch.testing import assert_close
from typer.testing import CliRunner

import rffm
from rffm.apply import assess, finetune, load_classifier, train_classifier
from rffm.apply.assessment import Assessment, as_json, as_text
from rffm.apply.recipe import BalancedBatches, run_config
from rffm.cli import app
from rffm.cli.options import plain_warnings
from rffm.config.loading import _keys
from rffm.config.schema import ClassifierConfig
from rffm.data import Dataset, Encoder, generate_dataset, load_labelled
from rffm.errors import Interrupted
from rffm.nn.eval import compute_accuracy
from rffm.nn.train import build_trainer
from rffm.objectives.downstream import Classification
from rffm.recordings import RecordingWarning
from tests.package import ranked
from tests.package.apply.signals import QUICK, SHAPES, WINDOW, signal, write, write_classes
from tests.package.runs import before_step, on_ranks
from tests.support import ROOT, toy_config


def test_a_stored_classifier_knows_new_recordings(stored, tmp_path):
    classifier = load_classifier(stored)
    assert (classifier.encoder.labels, classifier.input_samples) == (list(SHAPES), WINDOW)
    assert classifier.card.sample_rates == (250e3,)
    assert assess(classifier, write_classes(tmp_path, np.random.default_rng(1))).accuracy > 0.95


@pytest.mark.parametrize("architecture", ["cnn", "cldnn"])
def test_a_convolutional_classifier_learns_and_is_stored(architecture, labelled, tmp_path):
    trained = train_classifier(architecture, labelled, tmp_path / "model", ["train.steps=40", "data.window=32"], True)
    loaded, x = load_classifier(tmp_path / "model"), torch.randn(3, 1, 2, 32)
    assert_close(loaded.outputs(1e6 * x), trained.outputs(x), rtol=1e-3, atol=1e-3)
    assert assess(loaded, write_classes(tmp_path / "new", np.random.default_rng(1))).accuracy > 0.9


def test_a_seed_gives_the_same_bits(run, labelled, stored, tmp_path):
    before = torch.get_rng_state()
    finetune(run, labelled, tmp_path / "again", QUICK, quiet=True)
    assert (tmp_path / "again").read_bytes() == stored.read_bytes()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_probe_leaves_the_pretrained_weights_as_they_are(run, labelled):
    probe = finetune(run, labelled, overrides=["train.steps=60", "model.freeze=true"], quiet=True)
    assert_close(probe.front.model.state_dict(), rffm.load_pretrained(run).state_dict(), rtol=0, atol=0)
    assert probe.n_trainable_parameters == 2 * 64 + 3 * 65
    assert assess(probe, labelled).accuracy > 0.8


def test_the_standard_trainer_serves_a_pretrained_classifier(run, labelled):
    classifier = finetune(run, labelled, overrides=["train.steps=1"], quiet=True)
    data, le = load_labelled(labelled, WINDOW)
    build_trainer("standard", lr=5e-3, max_epochs=12, batch_size=24, seed=0)(classifier, data, data, le)
    assert compute_accuracy(classifier, data, le) > 0.95


def test_classes_that_differ_by_their_carrier_alone_keep_it(run, tmp_path, capsys):
    generator = np.random.default_rng(0)
    for carrier in 0.1, 0.2, 0.35:
        for number in range(10):
            write(tmp_path / str(carrier) / f"{number}.cf32", signal("tone", 8 * WINDOW, generator, carrier))
    classifier = finetune(run, tmp_path, overrides=QUICK)
    assert "carrier     left in" in capsys.readouterr().out
    assert assess(classifier, tmp_path).accuracy > 0.95


def test_a_class_of_one_recording_is_split_in_time(run, tmp_path, capsys):
    write_classes(tmp_path, np.random.default_rng(0), files=1)
    with pytest.warns(RecordingWarning, match="too few recordings"):
        classifier = finetune(run, tmp_path, overrides=QUICK)
    assert capsys.readouterr().out.count("finished") == 1
    assert assess(classifier, tmp_path).accuracy == 1


def test_one_window_of_each_class_is_enough_and_need_not_fill_its_patches(run, tmp_path):
    for name in SHAPES:
        write(tmp_path / name / "a.cf32", signal(name, 37, np.random.default_rng(0)))
    classifier = finetune(run, tmp_path, overrides=QUICK, quiet=True)
    assert (classifier.input_samples, assess(classifier, tmp_path).accuracy) == (37, 1)


@pytest.mark.parametrize("by", [signal_numbers.SIGINT, signal_numbers.SIGTERM])
def test_a_signal_saves_and_the_same_call_ends_with_the_same_bits(by, run, labelled, stored, tmp_path, capsys):
    for overrides in [*QUICK, "seed=1"], QUICK:
        with before_step(25, lambda _: os.kill(os.getpid(), by)), pytest.raises(Interrupted):
            finetune(run, labelled, tmp_path / "model", overrides)
    with pytest.warns(UserWarning, match="holds a stopped training with other settings"):
        finetune(run, labelled, tmp_path / "model", QUICK)
    assert re.findall(r"(\w+)/60  (stopped|resuming)", capsys.readouterr().out) == [
        *[("25", "stopped")] * 2,
        ("25", "resuming"),
    ]
    assert (tmp_path / "model").read_bytes() == stored.read_bytes()
    assert len(list(tmp_path.glob("model.training/*"))) == 1


def test_tiny_micro_batches_train_the_same_classifier_whatever_their_size(run, labelled):
    """On their own statistics, two examples would normalize to 1 and -1."""
    settings = ["train.steps=2", "data.batch_size=4", "optimizer.learning_rate=1e-5"]
    one, four = (finetune(run, labelled, None, [*settings, f"train.micro_batch_tokens={n}"], True) for n in (1, 10**6))
    assert_close(one.head.state_dict(), four.head.state_dict(), rtol=1e-3, atol=1e-6)
    assert one.head[0].running_mean.any()


def test_many_ranks_get_a_batch_that_batchnorm_can_use_and_the_same_steps(stored):
    one, eight = (run_config(ClassifierConfig(), load_classifier(stored), 2000, True, ranks) for ranks in (1, 8))
    assert (one.data.batch_size, eight.data.batch_size, one.train) == (24, 96, eight.train)


def test_the_model_outlives_a_closed_output(run, labelled, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, contextlib.redirect_stdout(closed):
        with Path("/dev/full").open("w") as full, contextlib.redirect_stderr(full), plain_warnings():
            warnings.simplefilter("always")
            warnings.warn("the log's disk is full", stacklevel=1)
        finetune(run, labelled, tmp_path / "model", ["train.steps=2"])
    assert load_classifier(tmp_path / "model").encoder.labels == list(SHAPES)
    assert not (tmp_path / "model.training").exists()


def test_batches_are_split_to_fit_and_a_divergence_is_named(run, labelled, monkeypatch):
    sizes, loss = [], Classification.loss
    monkeypatch.setattr(Classification, "loss", lambda self, x, y: sizes.append(len(y)) or loss(self, x, y))
    monkeypatch.setattr("rffm.optim.memory.CPU_BUDGET", 8 << 20)
    train_classifier("cnn", labelled, overrides=["train.steps=1"], quiet=True)
    assert len(sizes) > 1
    assert sum(sizes) == 24
    monkeypatch.setattr(Classification, "loss", lambda self, x, y: loss(self, x, y) / 0)
    with pytest.raises(rffm.NonFiniteError, match=r"forward.* loss at step 1"):
        finetune(run, labelled, overrides=QUICK, quiet=True)


def test_a_large_class_is_drawn_no_more_than_a_small_one_and_cannot_flatter_the_report():
    labels = np.repeat(["a", "b", "c"], [10, 980, 10])
    data, le = Dataset.from_numpy(np.ones((1000, 2, 8)), Label=labels, File=labels), Encoder(["a", "b", "c"], "Label")
    (batch,) = BalancedBatches(data, le, torch.tensor(data.labels(le)), toy_config(data__batch_size=900)).over(
        range(1), "cpu", slice(None)
    )
    assert batch.targets.bincount().tolist() == pytest.approx([300] * 3, abs=50)

    always_b = Assessment(
        data.df,
        le,
        data.labels(le),
        np.ones(1000, int),
        1 * (labels != "b"),
        np.zeros(1000),
        "windows",
        *np.zeros((3, 1000), bool),
    )
    text, report = as_text(always_b, []), json.loads(as_json(always_b, []))
    assert text.startswith("accuracy 33.3% as the mean over 3 of 3 classes, and 98.0% over all 1,000 windows")
    assert "right for 1 of 3 (33.3%)" in text
    assert [(x["precision"], x["recall"]) for x in report["classes"]] == [(None, 0), (0.98, 1), (None, 0)]


def test_training_recordings_are_left_out_of_a_score_or_else_named(stored, labelled, tmp_path):
    classifier, copies = load_classifier(stored), shutil.copytree(labelled, tmp_path / "copies")
    with pytest.warns(RecordingWarning, match=r"\d+ of 120 windows are left out, because the classifier was trained"):
        held_out = assess(classifier, copies)
    for file in held_out.df["File"].unique():
        Path(file).unlink()
    with pytest.warns(RecordingWarning, match="says nothing of new ones"):
        assert "was trained on" in as_text(assess(classifier, copies), []).splitlines()[1]


def test_ranks_train_one_classifier_together(run, labelled, tmp_path):
    command = ["finetune", run, labelled, "--out", tmp_path / "model", *(f"--set={x}" for x in QUICK)]
    codes, logs = on_ranks(2, tmp_path, ranked.command, list(map(str, command)))
    assert (codes, logs[1]) == ([0, 0], ""), logs
    assert re.search(r"ranks +2\n(.|\n)*validation accuracy (100|9\d)", logs[0])
    assert [path.name for path in tmp_path.glob("model*")] == ["model"]


def test_the_documented_architecture_and_downstream_task_train(run, labelled, tmp_path):
    _, architecture, task = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    (plugin := tmp_path / "plugin.py").write_text(architecture + task)
    command = [
        "train-classifier",
        "envelope",
        labelled,
        "--out",
        tmp_path / "a",
        "--plugin",
        plugin,
        "--set=train.steps=150",
    ]
    training, test = (generate_dataset("BPSK", [0, 20], 100, WINDOW, seed) for seed in range(2))
    with patch.dict(rffm.ARCHITECTURES), patch.dict(rffm.DOWNSTREAM_TASKS):
        output = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).output
        assert re.search(r"validation accuracy (100|9\d)", output)
        settings = ["task=snr", "data.augment.snr_db=null", "train.steps=150", "optimizer.learning_rate=1e-2"]
        finetune(run, training, tmp_path / "b", settings, quiet=True)
    regressor = load_classifier(tmp_path / "b")  # without the plug-in
    errors = 10 * regressor.outputs(test[0].signals(slice(None)))[:, 0].numpy() - test[0].df["SNR"]
    assert errors.abs().mean() < 4  # a constant is 10 dB off
    with pytest.raises(rffm.RffmError, match="task is snr, so it gives no classes"):
        assess(regressor, labelled)


def test_the_help_lists_every_setting():
    text = CliRunner().invoke(app, ["finetune", "--help"]).output
    sections = {key.partition(".")[0] for key in _keys(ClassifierConfig) if "." in key}
    keys = [key for key in _keys(ClassifierConfig) if key.count(".") < 2 and key not in sections]
    assert [key for key in keys if key not in text] == ["data.datatype", "data.sample_rate"]  # they have options


def test_a_file_that_appears_during_training_is_kept(run, labelled, tmp_path):
    appears = before_step(2, lambda _: (tmp_path / "model.safetensors").write_text("another job's"))
    with appears, pytest.warns(UserWarning, match=r"goes to .*model-2\.safetensors"):
        classifier = finetune(run, labelled, tmp_path / "model.safetensors", QUICK, quiet=True)
    assert (tmp_path / "model.safetensors").read_text() == "another job's"
    assert load_classifier(tmp_path / "model-2.safetensors").card == classifier.card


def test_mistakes_are_named_before_any_training(run, labelled, stored, tmp_path):
    before = stored.read_bytes()
    for arguments, message in [
        ((run, labelled, stored), "exists already"),
        ((run, labelled, stored / "model"), "could not be written"),
        ((run, labelled, None, ["train.step=1"]), "did you mean train.steps"),
        ((run, (Dataset.from_numpy(np.ones((2, 2, 8)), Gain=[0.5, 1]), Encoder([0.5, 1], "Gain"))), "and not 0.5"),
        ((run, (Dataset.from_numpy(np.ones((2, 2, 8)), Gain=[1, 2]), Encoder([1, 2], "Gain"))), "nothing to learn"),
        ((stored, labelled), "no checkpoint of a pretraining run"),
        ((run, write_classes(tmp_path, np.random.default_rng(0), ["tone"])), "two classes or more"),
    ]:
        with pytest.raises(rffm.RffmError, match=message):
            finetune(*arguments)
    assert stored.read_bytes() == before
    with pytest.raises(rffm.RffmError, match="has no labels yet"):
        load_classifier(run)


def test_mixed_rates_become_the_lowest_and_an_unknown_one_is_named(run, tmp_path):
    for name, rate in zip(SHAPES, ["250k", "1000k", "x"], strict=True):
        write_classes(tmp_path, np.random.default_rng(0), [name], files=1, rate=rate)
    with pytest.warns(RecordingWarning, match="give no sample rate, and are taken to have 250,000"):
        classifier = finetune(run, tmp_path, overrides=["train.steps=1", "data.validation_share=0"], quiet=True)
    assert classifier.card.sample_rates == (250e3,)


def test_clips_at_another_rate_are_resampled_or_taken_as_they_are(stored, tmp_path):
    classifier, generator = load_classifier(stored), np.random.default_rng(0)
    for number in range(10):
        faster = resample_poly(signal("pulses", 4 * WINDOW, generator, carrier=0.05), 4, 1)
        write(
            tmp_path / "a" / "pulses" / f"{number}_1000k.cf32", faster * np.exp(1j * np.arange(16 * WINDOW), dtype="c8")
        )
    resampled, as_they_are = (assess(classifier, tmp_path / "a", any_rate=x) for x in (False, True))
    assert (len(resampled.df), len(as_they_are.df), resampled.accuracy) == (40, 160, 1)
    with pytest.raises(rffm.RffmError, match=r"has 10,000 samples a second, too few to hold any class"):
        assess(classifier, write_classes(tmp_path / "b", generator, ["tone"], rate="10k"))
