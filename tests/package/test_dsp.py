"""The detector and the channelizer, on scenes whose right answers are known."""

import tracemalloc

import numpy as np
import pytest
from scipy.signal import resample_poly

from rffm.dsp import Channelizer, Detector, detect

RATE = 250_000


def noise(seconds, seed=0):
    return np.random.default_rng(seed).standard_normal(2 * int(seconds * RATE), "f4").view("c8") * 0.5**0.5


def keyed(count, seed, symbol=100):
    return np.random.default_rng(seed).integers(2, size=count // symbol + 1).repeat(symbol)[:count]


def add(x, start, end, hertz, db=20, kind="ook", seed=0):
    part = x[int(start * RATE) : int(end * RATE)]
    bits = keyed(len(part), seed, 100 if kind != "psk" else 10)
    bits[:100] = bits[-100:] = 1
    steps = hertz + (80e3 * (bits - 0.5) if kind == "fsk" else 0 * bits)
    envelope = {"ook": bits, "psk": np.convolve(2 * bits - 1, np.hanning(15) / 7, "same")}.get(kind, 1)
    part += 10 ** (db / 20) * envelope * np.exp(2j * np.pi * steps.cumsum() / RATE)
    return x


def boxes(x, rate=RATE):
    found = sorted(detect([x], rate), key=lambda t: (round(t.start / rate, 2), t.low))
    return np.array([(t.start / rate, t.end / rate, (t.low + t.high) / 2 * rate / 1e6) for t in found]).reshape(-1, 3)


def near(*rows):
    return pytest.approx(np.array(rows), abs=0.004)  # seconds and MHz


@pytest.mark.parametrize("gain", [1e-20, 1, 1e20])
def test_pulses_and_tones_join_into_one_box_for_each_transmission(gain):
    x = add(add(add(noise(1.2), 0, 0.1, 50e3), 0.3, 0.5, -20e3, kind="fsk"), 0.7, 1.2, -90e3, db=0) + 0.5
    assert boxes(x * gain) == near((0, 0.1, 0.05), (0.3, 0.5, -0.02), (0.7, 1.2, -0.09))


def test_snr_is_that_of_the_pulses_in_their_own_band():
    (found,) = detect([add(noise(0.6), 0.2, 0.4, 30e3, db=10, kind="psk")], RATE)
    assert found.snr_db == pytest.approx(10 + 10 * np.log10(0.75 / (found.high - found.low)), abs=1.5)


@pytest.mark.parametrize(("kind", "db"), [("ook", 20), ("ook", 8), ("psk", 20)])
def test_two_transmitters_at_once_stay_apart(kind, db):
    x = add(add(noise(0.6), 0.2, 0.4, -60e3, kind=kind), 0.2 + 0.02 * (db < 20), 0.4, 40e3, db, kind, seed=1)
    assert boxes(x)[:, 2] == pytest.approx([-0.06, 0.04], abs=0.004)


def test_the_harmonics_of_a_clipped_receiver_belong_to_their_transmission():
    x = add(noise(0.6), 0.2, 0.4, 23e3, db=40).view("f4").clip(-20, 20).view("c8")
    assert boxes(x) == near((0.2, 0.4, 0.023))


@pytest.mark.parametrize("fault", ["spurs", "gain up", "gain down", "dropouts", "narrow passband"])
def test_a_receivers_faults_are_no_transmissions(fault):
    x = add(add(noise(2), 0, 2, 71.3e3, 25, "tone"), 1.5, 1.6, -40e3)
    x[RATE // 2 + 77 :] *= {"gain up": 10, "gain down": 0.1}.get(fault, 1)
    x += 2 - 1j
    if fault == "dropouts":
        x[100_000:110_000] = x[130_000:130_300] = 0
    scale = 4 if fault == "narrow passband" else 1
    assert boxes(resample_poly(x, scale, 1), scale * RATE) == near((1.5, 1.6, -0.04))


def test_a_burst_that_fills_the_band_is_found_with_or_without_noise_around_it():
    for level in 1, 0:
        x = level * noise(1)
        x[100_000:130_000] += 5 * noise(0.12, seed=1)
        assert boxes(x) == near((0.4, 0.52, 0))


def test_nothing_is_found_in_nothing():
    for x in noise(0), noise(0.0004), noise(0.01), np.zeros(RATE, "c8"), np.ones(RATE, "c8"):
        assert not list(detect([x]))


def test_chunks_of_any_size_give_the_same_transmissions_within_half_a_second():
    x = add(add(noise(1.5), 0.1, 0.3, 50e3), 0.25, 0.6, -70e3, seed=1)
    cuts = np.sort(np.random.default_rng(0).integers(len(x), size=400))
    detector, found = Detector(RATE), []
    for chunk, end in zip(np.split(x, cuts), [*cuts, len(x)], strict=True):
        for transmission in detector.push(chunk):
            assert end - transmission.end < 0.4 * RATE
            found.append(transmission)
    assert len(found) == 2 and found == list(detect([x], RATE))


@pytest.mark.parametrize(("kind", "first"), [("psk", 0), ("tone", 1)])
def test_a_transmission_that_never_ends_comes_in_pieces_in_bounded_memory(kind, first):
    busy, detector, found, sizes = add(noise(1), 0, 1, 60e3, kind=kind), Detector(RATE), [], []
    tracemalloc.start()
    for second in range(8):
        found += detector.push(busy if second >= first else noise(1))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    lengths = np.array([t.end - t.start for t in found + detector.finish()]) / RATE
    assert lengths.max() < 1.1 and lengths.sum() == pytest.approx(8 - first, abs=0.02)
    assert sizes[-1] < 1.1 * sizes[5]


@pytest.mark.parametrize("ratio", [0.3, 1, 4.096, 80])
def test_a_channel_is_tuned_filtered_and_resampled(ratio):
    channelizer, unit = Channelizer(512, ratio), 1 / max(ratio, 1)
    center = round(0.2 * channelizer.length) / channelizer.length
    time = np.arange(channelizer.length) - channelizer.lead
    x = np.exp(2j * np.pi * (center + 0.02 * unit) * time) + 3 * np.exp(2j * np.pi * (center - 0.3 * unit) * time)
    (out,) = channelizer(x[None].astype("c8"), center, center - 0.05 * unit, center + 0.05 * unit)
    error = out / np.exp(2j * np.pi * 0.02 * unit * ratio * np.arange(512))
    assert out.dtype == np.complex64 and abs(error) == pytest.approx(1, abs=0.01)
    assert abs(np.angle(error / error[0])).max() < 0.1
