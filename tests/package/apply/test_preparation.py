"""A receiver's DC offset changes no result, and a carrier at 0 Hz is still classified. bench/dc.py does it at size."""

import numpy as np
import pytest
import torch

import rffm
from rffm.apply import finetune, load_classifier, load_embedder
from rffm.apply.card import sample_of_each_class
from rffm.apply.classifier import Card, Classifier
from rffm.apply.embedder import means_are_signal
from rffm.config.impairments import CHANNEL, Impairments
from rffm.data import Dataset, Encoder, generate_dataset
from rffm.nn.eval import evaluate
from rffm_kernels import BackendError
from tests.package.apply.signals import QUICK, SHAPES, signal
from tests.support import ROOT

CLASSES, WINDOW = Encoder(list(SHAPES), "Label"), 256


def windows(seed, carrier, dc):
    """Each class at unit power, with a DC offset of its own that would give it away."""
    generator, labels = np.random.default_rng(seed), np.repeat(list(SHAPES), 30)
    x = np.stack([signal(name, WINDOW, generator, carrier) for name in labels])
    x *= np.exp(2j * np.pi * generator.random((len(x), 1))) / np.sqrt(np.mean(np.abs(x) ** 2, 1, keepdims=True))
    return Dataset.from_numpy((x + np.repeat(dc, 30)[:, None]).astype(np.complex64), Label=labels)


@pytest.mark.parametrize(
    ("carrier", "dc", "tests"),
    [
        pytest.param(0.2, [0.3, 1j, -2], [(0.2, [0] * 3), (-0.33, [0.3, 1j, -2]), (0.4, [-2, 0.3, 1j])], id="offset"),
        pytest.param(0, [0] * 3, [(0, [0] * 3)], id="carriers at 0 Hz"),
    ],
)
def test_the_default_tells_a_dc_offset_from_a_carrier(run, carrier, dc, tests):
    classifier = finetune(run, (windows(0, carrier, dc), CLASSES), None, QUICK, quiet=True)
    assert classifier.card.remove_dc == bool(carrier)
    assert all(evaluate(classifier, windows(1, *test), CLASSES).accuracy > 0.95 for test in tests)


def test_embeddings_and_a_network_s_inputs_do_not_depend_on_a_dc_offset(run):
    clean, offset = (windows(0, 0.25, dc).signals(slice(30, None)) for dc in ([0] * 3, [0, 0.3j, 2]))
    cnn = Classifier(Card(architecture="cnn", input_samples=WINDOW, labels=("a", "b"), label_name="Label"))
    for front in load_embedder(run, WINDOW), cnn.front:
        assert (front(offset) - front(clean)).norm() < 0.03 * front(clean).norm()


@pytest.mark.parametrize(
    ("classes", "length", "channel", "expected"),
    [
        (["OOK", "BPSK"], 256, Impairments(), True),
        (["AM-SSB-WC", "AM-SSB-SC"], 256, Impairments(phase_deg=(-180, 180)), True),
        (["AM-DSB-WC", "AM-DSB-SC"], 128, CHANNEL, True),
        (["AM-DSB-WC", "AM-DSB-SC"], 1024, CHANNEL, False),
        (["BPSK", "QPSK"], 128, Impairments(), True),
        (["BPSK", "QPSK"], 512, Impairments(), False),
    ],
)
def test_carriers_at_0_hz_are_found_in_a_data_set(classes, length, channel, expected):
    data = generate_dataset(classes, [0, 20], 30, length, 0, channel)
    assert means_are_signal(*sample_of_each_class(*data)) == expected


def test_models_of_format_1_keep_their_dc_offset():
    assert not load_classifier(ROOT / "tests/fixtures/classifier-1.safetensors").card.remove_dc
    assert not rffm.load_pretrained(ROOT / "tests/fixtures/format-1.safetensors").remove_dc


def test_a_named_backend_prepares_or_raises(run):
    model, x = rffm.load_pretrained(run), torch.ones(1, 64, dtype=torch.complex64)
    model.backend = "no such"
    card = Card(architecture="cnn", input_samples=64, labels=("a", "b"), label_name="Label")
    with pytest.raises(BackendError, match="no such"):
        model.prepare(x)
    with pytest.raises(BackendError, match="no such"):
        Classifier(card, "no such").front(torch.ones(1, 1, 2, 64))
