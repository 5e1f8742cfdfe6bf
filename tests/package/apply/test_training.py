import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rffm
from rffm.apply import assess, finetune, load_classifier, train_classifier
from rffm.data import Dataset, Encoder, load_labelled
from rffm.nn.eval import compute_accuracy
from rffm.nn.train import build_trainer
from rffm.recordings import RecordingWarning
from tests.package.apply.signals import QUICK, SHAPES, WINDOW, signal, write, write_classes
from tests.package.runs import before_step


def test_a_stored_classifier_knows_new_recordings(stored, tmp_path):
    classifier = load_classifier(stored)
    assert (classifier.encoder.labels, classifier.input_samples) == (list(SHAPES), WINDOW)
    assert classifier.card.sample_rates == (250e3,)
    assert assess(classifier, write_classes(tmp_path, np.random.default_rng(1))).accuracy > 0.95


@pytest.mark.parametrize("architecture", ["cnn", "cldnn"])
def test_a_convolutional_classifier_learns_and_is_stored_whole(architecture, labelled, tmp_path):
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
        ((stored, labelled), "no checkpoint of a pretraining run"),
        ((run, write_classes(tmp_path, np.random.default_rng(0), ["tone"])), "two classes or more"),
    ]:
        with pytest.raises(rffm.RffmError, match=message):
            finetune(*arguments)
    assert stored.read_bytes() == before
    with pytest.raises(rffm.RffmError, match="has no labels yet"):
        load_classifier(run)


def test_mixed_rates_are_named_and_an_unknown_one_hides_no_others(run, tmp_path):
    for name, rate in zip(SHAPES, ["250k", "1000k", "x"], strict=True):
        write_classes(tmp_path, np.random.default_rng(0), [name], files=1, rate=rate)
    with pytest.warns(RecordingWarning, match="have 250,000 and 1,000,000 samples a second"):
        classifier = finetune(run, tmp_path, overrides=["train.steps=1", "data.validation_share=0"], quiet=True)
    assert classifier.card.sample_rates == (250e3, 1e6)


def test_what_a_classifier_cannot_judge_is_refused(stored, tmp_path):
    classifier, generator = load_classifier(stored), np.random.default_rng(0)
    faster = write_classes(tmp_path / "faster", generator, ["tone"], rate="1000k")
    with pytest.raises(rffm.RffmError, match=r"has 1,000,000 samples a second, .* trained on 250,000"):
        assess(classifier, faster)
    assert assess(classifier, faster, any_rate=True).accuracy > 0.9
    (faster / "tone").rename(faster / "whistle")
    with pytest.raises(rffm.RffmError, match="does not know whistle"):
        assess(classifier, faster)
