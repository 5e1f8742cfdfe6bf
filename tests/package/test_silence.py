"""Pretraining draws its windows from where there is signal."""

import functools
import re

import numpy as np
import pytest

import rffm
from rffm.data import open_data, silence
from tests.package.recordings import writers

LENGTH, WINDOW = 200_000, 1024
BURSTS = [(20_000, 24_000), (90_000, 92_000), (150_000, 154_000)]  # 5% of it


@pytest.fixture(params=[1 << 25, 0], ids=["detector", "candidates"])
def either_size(request, monkeypatch):
    monkeypatch.setattr(silence, "MOST_DETECTED_SAMPLES", request.param)


@functools.cache
def noise(seed=0):
    return np.random.default_rng(seed).normal(size=2 * LENGTH).astype("f4").view("c8")


@functools.cache
def modulated():
    symbols = 1j ** np.random.default_rng(1).integers(4, size=LENGTH // 8)
    return symbols.repeat(8) * np.exp(0.4j * np.arange(LENGTH))


@functools.cache
def bursts():
    on = np.zeros(LENGTH)
    for start, end in BURSTS:
        on[start:end] = 1
    return on * modulated()


def batches(folder, samples, skip="silence", size=300):
    samples.astype("c8").tofile(folder / "a_250k.cf32")
    config = rffm.load_config("mini", ["data.validation_share=0", f"data.batch_size={size}", f"data.skip={skip}"])
    return open_data([folder], config)[0]


def starts(training, step=1):
    return np.array([origin["start"] for origin in training.origins(step)])


@pytest.mark.parametrize("floor", [1, 0], ids=["noise", "squelched"])
def test_windows_hold_the_bursts_evenly(floor, either_size, tmp_path):
    training = batches(tmp_path, 1e-3 * (6 * bursts() + floor * (noise() + 20)))
    middles = starts(training) + WINDOW // 2
    fractions = [np.mean((middles > start - 200) & (middles < end + 200)) for start, end in BURSTS]
    assert sum(fractions) > 0.98 and fractions == pytest.approx([0.4, 0.2, 0.4], abs=0.08)
    assert int(re.search(r"about (\d+)% is silence", str(training.source))[1]) == pytest.approx(95, abs=3)


def test_a_window_depends_only_on_seed_step_and_place(either_size, tmp_path, monkeypatch):
    (6 * bursts() + noise(1))[:40_000].astype("c8").tofile(tmp_path / "b_250k.cf32")
    samples = (6 * bursts() + noise())[:100_000]
    samples[5000] = np.nan
    monkeypatch.setattr("rffm.data.batches.MOST_SCANNED_SAMPLES", 0)
    large, small = batches(tmp_path, samples, size=40), batches(tmp_path, samples, size=7)
    large.at(3)
    assert large.origins(9)[:7] == small.origins(9) != small.origins(8)


@pytest.mark.parametrize(
    "samples",
    [
        lambda: 0.3 * modulated() + noise(),
        lambda: 10 * modulated() * (1.1 + np.sin(np.arange(LENGTH) / 9000)) + 0.1 * noise(),
        lambda: 10 * modulated() + 50 * bursts() * np.exp(2j * np.arange(LENGTH)) + noise(),
    ],
    ids=["below the noise", "fading", "bursts over a signal"],
)
def test_signal_throughout_is_used_whole(samples, either_size, tmp_path):
    training, plain = (batches(tmp_path, samples(), skip) for skip in ("silence", "nothing"))
    assert training.origins(1) == plain.origins(1) and "silence" not in str(training.source)


def test_a_window_on_a_burst_crosses_no_retune(either_size, tmp_path):
    captures = [{"sample_start": start, "frequency": start} for start in (0, 151_000)]
    samples = (6 * bursts() + noise()).astype("c8").tobytes()
    writers.write_sigmf(tmp_path / "a", samples, captures, datatype="cf32_le", sample_rate=250e3)
    found = starts(
        open_data([tmp_path], rffm.load_config("mini", ["data.validation_share=0", "data.batch_size=300"]))[0]
    )
    assert found.min() < 151_000 < found.max()
    assert not ((found < 151_000) & (found + WINDOW > 151_000)).any()


def test_a_large_corpus_is_not_read_through(tmp_path, monkeypatch):
    monkeypatch.setattr(silence, "MOST_DETECTED_SAMPLES", 10 * LENGTH)
    np.tile((10 * (6 * bursts() + noise())).astype("c8").view("f4").astype("i1"), 20).tofile(tmp_path / "a.cs8")
    counts, read_into = [], silence.read_into
    monkeypatch.setattr(silence, "read_into", lambda out, x: counts.append(x.length.sum()) or read_into(out, x))
    assert "silence" in str(open_data([tmp_path], rffm.load_config("mini", ["data.validation_share=0"]))[0].source)
    assert sum(counts) < 5 * LENGTH
