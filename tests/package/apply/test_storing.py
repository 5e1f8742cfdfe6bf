import shutil

import pytest
import torch
from torch.testing import assert_close

import rffm
from rffm.apply import load_classifier, load_embedder, predict
from rffm.checkpoint import checkpoints, read_stored, write_stored
from tests.support import ROOT

FIRST = ROOT / "tests" / "fixtures" / "classifier-1.safetensors"  # users have such files, so it is never made again


def examples():
    """A chirp, pulses, a tone and silence."""
    t = torch.arange(64, dtype=torch.float64)
    return torch.stack(
        [3e3 * torch.exp(0.7j * t * t), 1e-3 * (t % 8 < 4) * torch.exp(1j * t), torch.exp(-2j * t), 0 * t]
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_first_stored_classifier_still_gives_its_outputs(backend):
    classifier, x = load_classifier(FIRST, "cpu", backend), torch.view_as_real(examples()).transpose(1, 2)[:, None]
    expected = [
        [1.9269, -0.9679, -1.1619],
        [-1.8292, 2.7666, -1.4068],
        [-3.6157, -1.0280, 4.3725],
        [-5.9589, 5.1376, -0.8917],
    ]
    assert_close(classifier.outputs(x), torch.tensor(expected), rtol=0, atol=1e-3)
    assert (classifier.encoder.labels, classifier.card.sample_rates) == (["=hiss", "pulses", "tone"], (250e3,))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_classifier_of_format_2_still_gives_its_outputs_and_confidences(backend):
    classifier = load_classifier(FIRST.with_stem("classifier-2"), "cpu", backend)
    expected = [[3.1486, -0.8104, -2.0407], [-2.4727, 1.2251, 0.8431], [-3.2272, -0.7238, 3.543]]
    assert_close(classifier.outputs(examples()[:3]), torch.tensor(expected), rtol=0, atol=1e-3)
    table = predict(classifier, examples()[:3].numpy(), sample_rate=250e3)
    assert table["confidence"].tolist() == pytest.approx([0.8278, 0.5053, 0.8707], abs=1e-3)
    assert len(classifier.trained_on) == 26


def test_a_classifier_gives_an_embedder_of_any_window_and_draws_no_random_numbers():
    before = torch.get_rng_state()
    assert load_embedder(FIRST, window=10).outputs(torch.ones(3, 1, 2, 10)).shape == (3, 64)
    assert torch.equal(torch.get_rng_state(), before)


def test_weights_that_do_not_fit_their_card_are_refused(tmp_path):
    header, weights = read_stored(FIRST)
    write_stored(tmp_path / "model", weights, {"classifier": header["classifier"] | {"labels": ["a", "b"]}})
    with pytest.raises(rffm.RffmError, match="do not fit the classifier"):
        load_classifier(tmp_path / "model")


def test_saving_over_a_stored_file_loses_nothing(run, tmp_path):
    path, checkpoint = shutil.copy(FIRST, tmp_path / "model"), shutil.copy(checkpoints(run)[-1], tmp_path)
    classifier = load_classifier(path)
    classifier.head[1].bias.data += 1
    for name in "model", "new.safetensors", "weights.pt":
        classifier.save(tmp_path / name)
        (other := load_classifier(FIRST)).load(tmp_path / name)
        assert_close(other.state_dict(), classifier.state_dict())
    assert load_classifier(path).card == classifier.card
    assert torch.load(tmp_path / "weights.pt").keys() == classifier.state_dict().keys()
    for model, target in (classifier.front, path), (classifier.front, checkpoint), (classifier, checkpoint):
        with pytest.raises(rffm.RffmError, match="must not replace"):
            model.save(target)
