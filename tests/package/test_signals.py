"""The receivers here are written from the textbook. They ask the generator for settings, never for symbols."""

import functools
import json
import math

import numpy as np
import pytest
import sigmf
import torch
import typer
from pydantic import ValidationError
from scipy import ndimage, signal, special, stats
from typer.testing import CliRunner

from rffm.cli import synth
from rffm.config.impairments import CHANNEL, Impairments
from rffm.data import generate_dataset
from rffm.data.sources import _compiles
from rffm.errors import RffmError
from rffm.signals import MODULATIONS, RADIOML_2016, RADIOML_2018, SYNONYMS, describe, generate, generation, impair

OFF = Impairments()
Q = stats.norm.sf


def examples(name, rows, samples, es_n0_db=None, **impairments):
    """For each row: its samples, with noise too if asked, their times in symbols, its samples a symbol and roll-off."""
    for seed in torch.arange(rows).split(1):
        drawn = describe(seed, [name])
        per_symbol = drawn.samples_per_symbol.item()
        channels = [Impairments(**impairments)]
        if es_n0_db is not None:
            channels.append(Impairments(snr_db=es_n0_db - 10 * math.log10(per_symbol)))
        x = np.squeeze([generate(seed, samples, [name], channel).samples[0].numpy() for channel in channels])
        time = drawn.start.item() + np.arange(samples) / per_symbol
        yield x.astype(complex), time, per_symbol, drawn.roll_off.item()


def through(x, **impairments):
    x = torch.tensor(x, dtype=torch.complex64)
    return impair(x, torch.arange(len(x)), Impairments(**impairments)).numpy().astype(complex)


def frequency(x):
    return np.angle(x[..., 1:] * x[..., :-1].conj()) / (2 * np.pi)


def power(x, axis=None):
    return np.mean(np.abs(x) ** 2, axis)


def assert_rate(errors, expected):
    """Within four standard deviations, and with enough errors for that to be a small part of a dB."""
    errors = np.concatenate(errors)
    assert expected * len(errors) > 500
    assert errors.mean() == pytest.approx(expected, abs=4 * math.sqrt(expected / len(errors)))


# Linear modulations


def matched(x, time, per_symbol, roll_off, early=0.0):
    """The output of a root raised cosine filter, once a symbol."""
    f = np.abs(np.fft.fftfreq(x.shape[-1])) * per_symbol
    response = np.sqrt((1 + np.cos(np.pi * np.clip((f - (1 - roll_off) / 2) / roll_off, 0, 1))) / 2)
    fine = signal.resample(np.fft.fft(x) * response, 2 * x.shape[-1], axis=-1, domain="freq")
    at = (np.arange(20, int(time[-1]) - 20) - early - time[0]) * per_symbol * 2
    return np.array([ndimage.map_coordinates(row, [at]) for row in np.atleast_2d(fine)])


def ring(count, radius=1.0, degrees=0.0):
    return radius * np.exp(1j * np.radians(degrees + 360 * np.arange(count) / count))


def grid(side, corner=math.inf):
    axis = range(1 - side, side, 2)
    return np.array([complex(i, q) for i in axis for q in axis if abs(i) < corner or abs(q) < corner])


POINTS = {
    "OOK": np.arange(2),
    "4ASK": np.arange(4),
    "8ASK": np.arange(8),
    "PAM4": np.array([-3, -1, 1, 3]),
    "BPSK": ring(2),
    "QPSK": grid(2),
    "OQPSK": grid(2),
    **{f"{order}PSK": ring(order) for order in (8, 16, 32)},
    **{f"{side**2}QAM": grid(side) for side in (4, 8, 16)},
    "32QAM": grid(6, corner=5),
    "128QAM": grid(12, corner=9),
    "16APSK": np.r_[ring(4, 1, 45), ring(12, 2.85, 15)],
    "32APSK": np.r_[ring(4, 1, 45), ring(12, 2.84, 15), ring(16, 5.27)],
    "64APSK": np.r_[ring(8, 1, 22.5), ring(16, 2.2, 11.25), ring(20, 3.6, 9), ring(20, 5.2, 9)],
    "128APSK": np.concatenate([ring(n, radius, 180 / n) for radius, n in enumerate((8, 16, 24, 32, 48), 1)]),
}


def decide(symbols, points):
    """The nearest points and the distances to them, after the gain that fits the first row best."""
    points = points / np.sqrt(power(points))
    symbols = symbols / np.sqrt(power(symbols[0]))
    for _ in range(2):
        nearest = points[np.abs(symbols[0, :, None] - points).argmin(-1)]
        symbols = symbols * power(nearest) / np.mean(symbols[0] * nearest.conj()).real
    distances = np.abs(symbols[..., None] - points)
    return distances.argmin(-1), distances.min(-1)


def receive_linear(name, x, *timing):
    symbols = matched(x, *timing)
    if name == "OQPSK":
        symbols = symbols.real + 1j * matched(x, *timing, early=0.5).imag
    return decide(symbols, POINTS[name])


@pytest.mark.parametrize("name", POINTS)
def test_symbols_lie_on_the_constellation_and_use_all_of_it(name):
    decided, distances = np.concatenate([receive_linear(name, *row) for row in examples(name, 3, 8192)], axis=2)
    assert np.sqrt(power(distances)) < 0.01
    assert stats.chisquare(np.bincount(decided[0].astype(int), minlength=len(POINTS[name]))).pvalue > 1e-4
    assert abs(np.corrcoef(decided[0, 1:], decided[0, :-1])[0, 1]) < 0.08


def pam_errors(order, es_n0, energy):
    """`energy` is the mean of levels that lie 2 apart."""
    return 2 * (1 - 1 / order) * Q(math.sqrt(2 * es_n0 / energy))


def symbol_errors(name, es_n0):
    order = len(POINTS[name])
    if name in ("OOK", "4ASK", "8ASK"):
        return pam_errors(order, es_n0, 2 * (order - 1) * (2 * order - 1) / 3)
    if name in ("BPSK", "PAM4"):
        return pam_errors(order, es_n0, (order**2 - 1) / 3)
    if name.endswith(("QAM", "QPSK")):
        return 1 - (1 - pam_errors(math.isqrt(order), es_n0, 2 * (order - 1) / 3)) ** 2
    return 2 * Q(math.sqrt(2 * es_n0) * math.sin(math.pi / order))


ES_N0_DB = {"OOK": 4, "4ASK": 13, "8ASK": 20, "PAM4": 9, "BPSK": 1, "QPSK": 5, "OQPSK": 5, "8PSK": 10, "16PSK": 16}
ES_N0_DB |= {"32PSK": 22, "16QAM": 13, "64QAM": 19, "256QAM": 25}


@pytest.mark.parametrize(("name", "es_n0_db"), ES_N0_DB.items())
def test_linear_error_rates_match_theory(name, es_n0_db):
    decided = [receive_linear(name, *row)[0] for row in examples(name, 6, 2**15, es_n0_db)]
    assert_rate([sent != received for sent, received in decided], symbol_errors(name, 10 ** (es_n0_db / 10)))


# Frequency keying


def per_symbol_sums(x, time):
    return np.add.reduceat(x, np.flatnonzero(np.diff(np.floor(time))) + 1, axis=-1)[..., :-1]


@pytest.mark.parametrize(("order", "es_n0_db"), [(2, 6), (4, 7), (8, 8)])
def test_fsk_error_rates_match_theory_for_orthogonal_tones(order, es_n0_db):
    errors, tones = [], np.arange(order) - (order - 1) / 2
    for x, time, *_ in examples(f"{order}FSK", 6, 2**15 * order // 2, es_n0_db):
        energies = np.abs(per_symbol_sums(x[:, None] * np.exp(-2j * np.pi * tones[:, None] * time), time))
        errors.append(np.not_equal(*energies.argmax(1)))
    n, es_n0 = np.arange(1, order), 10 ** (es_n0_db / 10)
    assert_rate(errors, np.sum(-((-1.0) ** n) * special.comb(order - 1, n) / (n + 1) * np.exp(-es_n0 * n / (n + 1))))


def test_msk_has_the_error_rate_of_bpsk():
    errors = []
    for x, time, *_ in examples("MSK", 6, 2**15, es_n0_db=1):
        # I carries a half sine over each two symbols, about the odd or about the even boundaries.
        rails = [per_symbol_sums(x.real * np.sin(np.pi / 2 * (time + odd)), (time + odd) / 2) for odd in (0, 1)]
        errors.append(np.not_equal(*np.sign(max(rails, key=lambda rail: power(rail[0])))))
    assert_rate(errors, Q(math.sqrt(2 * 10**0.1)))


@pytest.mark.parametrize("order", [2, 4, 8])
@pytest.mark.parametrize(("kind", "index"), [("FSK", 1), ("GFSK", 1), ("MSK", 0.5), ("GMSK", 0.5)])
def test_keyed_phase_has_its_index_levels_and_pulse(kind, index, order):
    name = kind if order == 2 and kind != "FSK" else f"{order}{kind}"
    (x, time, *_), *_ = examples(name, 1, 4096)
    fine = np.arange(-4000, 4001) / 1000
    pulse = ((fine > 0) & (fine <= 1)).astype(float)
    if kind.startswith("G"):
        pulse = ndimage.gaussian_filter1d(pulse, 1000 * math.sqrt(math.log(2)) / (2 * math.pi * 0.35))
    turned = np.interp(time[:1500, None] - np.arange(-2, time[1500] + 2), fine, pulse.cumsum() / 1000)
    steps = np.diff(turned, axis=0) * index / 2
    levels = np.linalg.lstsq(steps, frequency(x[:1500]), rcond=1e-6)[0]
    assert np.abs(steps @ levels - frequency(x[:1500])).max() < 2e-3
    assert set(levels[5:-5].round(1)) == set(range(1 - order, order, 2))
    np.testing.assert_allclose(np.abs(x), 1, atol=1e-5)


# Analog modulations, OFDM, chirps and bursts


def share_in(x, per_symbol, low, high):
    f = np.fft.fftfreq(len(x)) * per_symbol
    spectrum = np.abs(np.fft.fft(x * np.hanning(len(x)))) ** 2
    return spectrum[(f > low) & (f < high)].sum() / spectrum.sum()


@pytest.mark.parametrize(
    ("name", "carrier", "upper"),
    [
        ("AM-DSB-WC", (0.9, 0.97), 0.5),
        ("AM-DSB-SC", (0, 1e-3), 0.5),
        ("AM-SSB-WC", (0.48, 0.92), 1),
        ("AM-SSB-SC", (0, 1e-3), 1),
    ],
)
def test_am_has_its_carrier_and_sidebands(name, carrier, upper):
    for x, _, per_symbol, _ in examples(name, 4, 2**14):
        assert carrier[0] <= abs(x.mean()) ** 2 <= carrier[1]
        assert share_in(x - x.mean(), per_symbol, 0.04, 1.26) == pytest.approx(upper, abs=2e-3)
        assert share_in(x - x.mean(), per_symbol, -1.26, -0.04) == pytest.approx(1 - upper, abs=2e-3)


@pytest.mark.parametrize("name", ["FM", "WBFM"])
def test_a_discriminator_finds_fm_s_message_and_deviation(name):
    deviations = describe(torch.arange(4), [name]).depth.tolist()
    for (x, _, per_symbol, _), deviation in zip(examples(name, 4, 2**16), deviations, strict=True):
        message = frequency(x) * per_symbol
        np.testing.assert_allclose(np.abs(x), 1, atol=1e-5)
        assert message.std() == pytest.approx(deviation, rel=0.08) and (deviation > 1.5) == (name == "WBFM")
        assert share_in(message, per_symbol, 0.04, 1.26) > 0.495


@pytest.mark.parametrize(("size", "side"), [(64, 26), (256, 104)])
def test_ofdm_carries_16qam_on_its_subcarriers_after_a_cyclic_prefix(size, side):
    for x, time, per_symbol, _ in examples(f"OFDM-{size}", 3, 2**14):
        at = np.arange(2, int(time[-1]) - 2)[:, None] + np.arange(size * 5 // 4) / (size * 5 // 4)
        fine = signal.resample(x, 4 * len(x))
        symbols = ndimage.map_coordinates(fine, [(at - time[0]) * per_symbol * 4])
        middle = np.arange(size // 16, size * 3 // 16)  # of the prefix, away from the jumps between symbols
        assert power(symbols[:, middle] - symbols[:, middle + size]) < 1e-3
        cells = np.fft.fft(np.roll(symbols[:, size // 8 : size // 8 + size], -size // 8, axis=1))
        used = np.r_[1 : side + 1, -side:0]
        decided, distances = decide(cells[:, used].reshape(1, -1), grid(4))
        assert np.sqrt(power(distances)) < 0.03 and len(np.unique(decided)) == 16
        assert power(np.delete(cells, used, axis=1)) < 1e-3 * power(cells[:, used])


@pytest.mark.parametrize("name", ["LFM", "LFM-TRIANGLE"])
def test_chirps_sweep_linearly(name):
    widths, first_ways = describe(torch.arange(8), [name]).depth.tolist(), set()
    for (x, time, per_symbol, _), width in zip(examples(name, 8, 8192), widths, strict=True):
        sweeps = [frequency(x[np.floor(time) == sweep]) * per_symbol for sweep in range(1, 5)]
        ways = np.sign([sweep[-1] for sweep in sweeps])
        for sweep, way in zip(sweeps, ways, strict=True):
            np.testing.assert_allclose(sweep, way * width * np.linspace(-0.5, 0.5, len(sweep)), atol=0.015 * width)
        assert set(ways[1:] * ways[:-1]) == {1 if name == "LFM" else -1}
        first_ways.add(ways[0])
    assert first_ways == {-1, 1}


def test_dechirping_css_leaves_one_of_128_tones():
    found = []
    for x, time, per_symbol, _ in examples("CSS", 4, 2**14):
        chip = np.arange(128)
        at = np.arange(1, int(time[-1]) - 1)[:, None] + chip / 128
        chips = ndimage.map_coordinates(signal.resample(x, 4 * len(x)), [(at - time[0]) * per_symbol * 4])
        sweep = np.exp(1j * np.pi * (chip**2 / 128 - chip))
        tones = max((np.abs(np.fft.fft(chips * base)) / 128 for base in (sweep, sweep.conj())), key=np.max)
        assert tones.max(1).min() > 0.97
        found += tones.argmax(1).tolist()
    assert len(set(found)) > 50


@pytest.mark.parametrize("name", [name for name in MODULATIONS if name.startswith("BURST-")])
def test_a_burst_is_one_stretch_of_its_modulation(name):
    seeds, starts = torch.arange(16), set()
    bursts, whole = (generate(seeds, 2048, [each], OFF).samples.numpy() for each in (name, name[len("BURST-") :]))
    for burst, steady in zip(bursts, whole, strict=True):
        first, last = np.flatnonzero(burst)[[0, -1]]
        inner = slice(first + 80, last - 80)
        assert 0.19 < (last - first) / 2048 < 0.71
        np.testing.assert_allclose(*(x[inner] / np.sqrt(power(x[inner])) for x in (burst, steady)), atol=1e-4)
        assert abs(burst[first]) < 0.05 and abs(burst[last]) < 0.05
        starts.add(first)
    assert len(starts) > 12


# Impairments

ONES = np.ones((1, 4096))
TONE = np.exp(2j * np.pi * np.arange(4096) / 16)[None]


def test_phase_and_carrier_offset_fill_their_ranges():
    y = through(np.ones((500, 64)), phase_deg=(10, 50), carrier_offset=(-0.1, 0.3))
    assert stats.kstest(np.angle(y[:, 0], deg=True), "uniform", (10, 40)).pvalue > 1e-3
    assert stats.kstest(frequency(y).mean(1), "uniform", (-0.1, 0.4)).pvalue > 1e-3
    far = through(np.ones((1, 2**19)), carrier_offset=0.123)[0]
    np.testing.assert_allclose(far, np.exp(2j * np.pi * 0.123 * np.arange(2**19)), atol=1e-5)


@pytest.mark.parametrize("ppm", [-10_000, 40, 10_000])
def test_a_clock_offset_stretches_time(ppm):
    tones, time = np.array([[0.01], [-0.2], [0.35]]), np.arange(4096)
    y = through(np.exp(2j * np.pi * tones * time), clock_offset_ppm=ppm)
    np.testing.assert_allclose(y[:, 16:-64], np.exp(2j * np.pi * tones * time * (1 + ppm / 1e6))[:, 16:-64], atol=3e-3)
    (x, time, per_symbol, roll_off), *_ = examples("QPSK", 1, 4096, clock_offset_ppm=ppm)
    fast = 1 + ppm / 1e6
    _, distances = receive_linear("QPSK", x, time[0] + (time - time[0]) * fast, per_symbol / fast, roll_off)
    assert distances.max() < 0.03


def test_multipath_has_its_delay_and_unit_mean_power():
    response = through(np.tile(np.eye(1, 32), (4000, 1)), multipath_delay=9)
    profile = power(response, axis=0)
    assert profile.sum() == pytest.approx(1, abs=0.04)
    assert profile[:10].all() and not profile[10:].any() and profile[0] > 3 * profile[9]


@pytest.mark.parametrize("k_db", [-100, 6])
def test_flat_fading_is_rician(k_db):
    k, y = 10 ** (k_db / 10), through(np.ones((4000, 2)), rician_k_db=k_db)
    assert (y[:, 0] == y[:, 1]).all()
    assert stats.kstest(np.abs(y[:, 0]), "rice", (math.sqrt(2 * k), 0, math.sqrt(0.5 / (k + 1)))).pvalue > 1e-3


def test_doppler_decorrelates_as_in_clarke_s_model():
    y = through(np.ones((4000, 100)), doppler=0.01)
    np.testing.assert_allclose((y * y[:, :1].conj()).mean(0), special.j0(2 * np.pi * 0.01 * np.arange(100)), atol=0.06)


def test_generated_echoes_are_there_from_the_first_sample():
    x = generate(torch.arange(2000), 32, ["FM"], Impairments(multipath_delay=24)).samples.numpy()
    np.testing.assert_allclose(power(x, axis=0), 1, atol=0.1)


def test_phase_noise_is_a_random_walk():
    y = through(np.ones((1000, 101)), phase_noise_deg=2)
    np.testing.assert_allclose(np.abs(y), 1, atol=1e-6)
    assert 360 * frequency(y).std() == pytest.approx(2, rel=0.02)
    assert 360 * frequency(y).sum(1).std() == pytest.approx(20, rel=0.08)


@pytest.mark.parametrize(("gain_db", "phase_deg"), [(1, None), (None, 5), (-2, -10)])
def test_iq_imbalance_has_its_gain_angle_and_image(gain_db, phase_deg):
    y = through(TONE, iq_gain_db=gain_db, iq_phase_deg=phase_deg)[0]
    gain, lean, spectrum = 10 ** ((gain_db or 0) / 20), math.radians(phase_deg or 0), np.abs(np.fft.fft(y)) ** 2
    assert y.real.std() / y.imag.std() == pytest.approx(gain, rel=1e-5)
    assert np.corrcoef(y.real, y.imag)[0, 1] == pytest.approx(math.sin(lean), abs=1e-5)
    cross = 2 * gain * math.cos(lean)
    assert spectrum[-256] / spectrum[256] == pytest.approx((1 + gain**2 - cross) / (1 + gain**2 + cross), rel=1e-3)


def test_noise_is_white_and_gaussian_at_the_stated_snr_after_any_channel():
    seeds = torch.arange(64)
    noisy, clean = generate(seeds, 4096), generate(seeds, 4096, impairments=CHANNEL.model_copy(update={"snr_db": None}))
    noise = (noisy.samples - clean.samples).numpy()
    measured = 10 * np.log10(power(clean.samples.numpy(), axis=1) / power(noise, axis=1))
    np.testing.assert_allclose(measured, noisy.snr_db, atol=0.3)
    assert clean.snr_db.isposinf().all() and noisy.snr_db.min() < 13 and noisy.snr_db.max() > 27
    noise /= np.sqrt(power(noise, axis=1))[:, None]
    assert stats.kstest(noise.view(np.float32).ravel()[:100_001] * math.sqrt(2), "norm").pvalue > 1e-3
    assert np.abs(np.fft.ifft(power(np.fft.fft(noise), axis=0))[1:]).max() / 4096 < 0.01
    assert np.abs(np.corrcoef(noise) - np.eye(64)).max() < 0.07 and abs(np.mean(noise**2)) < 0.01


@pytest.mark.parametrize("gain", [1e-20, 1e20])
def test_impairments_do_not_depend_on_gain(gain):
    x = generate(torch.arange(8), 512).samples.numpy().astype(complex)
    np.testing.assert_allclose(through(x * gain, **dict(CHANNEL)) / gain, through(x, **dict(CHANNEL)), atol=1e-5)


def test_silence_stays_silent_and_no_impairment_changes_nothing():
    assert not through(0 * ONES, **dict(CHANNEL)).any()
    assert (through(TONE) == TONE.astype(np.complex64)).all()


@pytest.mark.parametrize("causal", [True, False])
def test_padding_does_not_affect_a_row(causal):
    seeds, lengths = torch.arange(5), torch.tensor([0, 1, 77, 299, 300])
    x = generate(seeds, 300).samples
    padded = torch.where(torch.arange(300) < lengths[:, None], x, math.nan)
    y = impair(padded, seeds, CHANNEL, lengths, causal)
    assert padded[0].isnan().all()  # the input is left as it was
    for row, length in enumerate(lengths.tolist()):
        alone = impair(x[row, None, :length], seeds[row, None], CHANNEL, causal=causal)
        torch.testing.assert_close(y[row, :length], alone[0])
        assert not y[row, length:].any()


def test_impairing_a_generated_row_under_its_own_seed_adds_other_noise():
    seeds, noisy = torch.arange(4), Impairments(snr_db=0)
    clean = generate(seeds, 4096, impairments=OFF).samples
    first, second = generate(seeds, 4096, impairments=noisy).samples - clean, impair(clean, seeds, noisy) - clean
    assert (first * second.conj()).mean().abs() < 0.05


@pytest.mark.parametrize(
    "settings",
    [
        *({"snr_db": value} for value in ((20, 10), (0, math.inf), math.nan, (1, 2, 3), False, "loud")),
        *({name: (-1, 0)} for name in ("multipath_delay", "doppler", "phase_noise_deg")),
        *({"carrier_offset": 0.6}, {"clock_offset_ppm": -1e6}, {"iq_phase_deg": 90}, {"noise": 3}),
    ],
)
def test_impossible_impairments_are_refused(settings):
    with pytest.raises(ValidationError, match=next(iter(settings))):
        Impairments(**settings)


def test_impairments_are_off_by_default_and_survive_json():
    assert not OFF and Impairments(snr_db=0)
    assert [name for name, ends in CHANNEL if not ends] == ["adc_headroom_db"]
    assert Impairments.model_validate_json(CHANNEL.model_dump_json()) == CHANNEL


# Batches


@pytest.mark.parametrize("samples", [128, 1001])
def test_a_row_depends_only_on_its_seed(samples):
    seeds = torch.cat([torch.arange(300), torch.tensor([-1, 2**63 - 1, -(2**63), 2**32])])
    state, whole = torch.get_rng_state(), generate(seeds, samples)
    impaired = impair(whole.samples, seeds, CHANNEL)
    assert torch.equal(state, torch.get_rng_state())
    assert len(whole.samples[:, 0].real.unique()) == len(seeds)
    for rows in torch.arange(len(seeds)).flip(0).split([1] * 20 + [3, 7, 32, 242]):
        assert all(map(torch.equal, generate(seeds[rows], samples), (field[rows] for field in whole)))
        assert torch.equal(impair(whole.samples[rows], seeds[rows], CHANNEL), impaired[rows])


def test_the_compiler_traces_one_graph_that_gives_the_same_signals(monkeypatch):
    compiled = functools.partial(torch.compile, fullgraph=True, backend="eager")
    monkeypatch.setattr(generation, "_compiled", lambda: compiled(generation._generate))
    seeds = torch.arange(400)
    eager = generate(seeds, 100)
    assert len(eager.labels.unique()) == len(MODULATIONS)
    torch.testing.assert_close(generate(seeds, 100, compile=True), eager, rtol=0, atol=1e-4)
    real = compiled(impair)(torch.view_as_real(eager.samples).mT, seeds, CHANNEL, seeds % 101, False)
    torch.testing.assert_close(
        torch.complex(*real.unbind(1)), impair(eager.samples, seeds, CHANNEL, seeds % 101, False)
    )


def test_compiled_generation_is_used_only_if_it_agrees(caplog):
    assert _compiles(lambda compile: generate(torch.arange(4), 16))
    assert not _compiles(lambda compile: generate(torch.arange(4) + compile, 16))
    assert "other samples" in caplog.text


def test_seeds_give_the_signals_that_stored_runs_were_trained_on():
    x = generate(torch.arange(400), 64).samples
    sums = torch.stack([x.sum(), impair(x, torch.arange(400), CHANNEL).sum()])
    torch.testing.assert_close(sums, torch.tensor([-594.714 - 110.41j, -215.297 - 458.831j]), rtol=0, atol=0.01)


def test_a_mixed_batch_holds_what_its_labels_say_with_unit_power():
    seeds = torch.arange(1000)
    mixed = generate(seeds, 256, impairments=OFF)
    assert mixed.samples.dtype == torch.complex64 and stats.chisquare(mixed.labels.bincount()).pvalue > 1e-3
    np.testing.assert_allclose(power(mixed.samples.numpy(), axis=1), 1, rtol=1e-4)
    for label, name in enumerate(MODULATIONS):
        rows = mixed.labels == label
        torch.testing.assert_close(mixed.samples[rows], generate(seeds[rows], 256, [name], OFF).samples)


@pytest.mark.parametrize(("rows", "samples"), [(0, 8), (500, 1), (500, 3)])
def test_the_smallest_batches_are_finite(rows, samples):
    made = generate(torch.arange(rows), samples).samples
    assert made.shape == (rows, samples) and impair(made, torch.arange(rows), CHANNEL).isfinite().all()


def test_radioml_s_classes_are_all_there_and_distinct():
    for names, count in ((RADIOML_2016, 11), (RADIOML_2018, 24)):
        assert len({SYNONYMS.get(name, name) for name in names} & set(MODULATIONS)) == len(names) == count


def test_bad_arguments_are_refused():
    seeds, x = torch.arange(2), torch.ones(2, 8, dtype=torch.complex64)
    for call, cause in [
        (lambda: generate(seeds, 8, ["BPSK", "QAM7"]), r"'QAM7'.*OOK.*OFDM-64"),
        (lambda: generate(seeds, 8, "BPSK"), "a list"),
        (lambda: generate(seeds, 8, []), "one or more"),
        (lambda: generate(seeds, 0), "one sample"),
        (lambda: generate(seeds.float(), 8), "int64"),
        (lambda: impair(x.real, seeds, CHANNEL), "complex64"),
        (lambda: impair(x, seeds[:1], CHANNEL), "a row for each"),
        (lambda: impair(x, seeds, CHANNEL, torch.tensor([8, 9])), "from 0 to 8"),
    ]:
        with pytest.raises(RffmError, match=cause):
            call()


# rffm synth


def run_synth(out, *options):
    app = typer.Typer()
    app.command()(synth)
    result = CliRunner().invoke(app, ["--out", str(out), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("error")
def test_synth_writes_valid_sigmf_whose_labels_and_snrs_are_true(tmp_path):
    run_synth(
        tmp_path, "--classes", "BPSK,AM-DSB-WC", "--count", "21", "--snr", "5,15,inf", "--no-channel", "--seed", "0"
    )
    found = []
    for path in tmp_path.glob("*.sigmf-meta"):
        sigmf.validate.validate(json.loads(path.read_text()))
        recording, pairs = sigmf.fromfile(path), []
        for note in recording.get_annotations():
            x = recording.read_samples(note["core:sample_start"], note["core:sample_count"])
            snr_db = note.get("rffm:snr_db", math.inf)
            assert len(x) == 1024 and (abs(x.mean()) > 0.7) == (note["core:label"] == "AM-DSB-WC")
            assert 2 * power(x.imag) == pytest.approx(10 ** (-snr_db / 10), rel=0.2)  # both classes are real
            pairs.append((note["core:label"], snr_db))
            found.append(x.tobytes())
        assert len(set(pairs)) == 6 and {pairs.count(pair) for pair in pairs} == {len(pairs) // 6}
    assert len(set(found)) == len(found) == 2 * 3 * 21


def test_synth_makes_new_examples_unless_given_its_seed_and_overwrites_nothing(tmp_path):
    options = "--classes", "BPSK,FM", "--count", "2", "--length", "16", "--snr", "10"
    seed = run_synth(tmp_path / "a", *options).split()[-1]
    run_synth(tmp_path / "b", *options, "--seed", seed)
    run_synth(tmp_path / "c", *options)
    first, other = contents(tmp_path / "a"), contents(tmp_path / "c")
    assert json.loads(first["synth-00000.sigmf-meta"])["global"]["rffm:seed"] == int(seed)
    assert not set(first.values()) & set(other.values())
    for taken in (tmp_path / "a", tmp_path / "a" / min(first)):
        with pytest.raises(RffmError, match="not an empty folder"):
            run_synth(taken)
    assert contents(tmp_path / "a") == first == contents(tmp_path / "b")


def test_generated_datasets_share_no_example_unless_they_share_a_seed():
    def made(**seed):
        torch.manual_seed(0)
        data, _ = generate_dataset("QPSK", [10], 5, 16, **seed)
        return {x.tobytes() for x in data.df["I"]}, data.metadata["seed"]

    (first, seed), (second, _) = made(), made()
    assert not first & second and made(seed=seed)[0] == first


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--classes", "BPSK,nope"], "'nope'"),
        (["--snr", "high"], "takes numbers"),
        (["--snr", "nan"], "not possible"),
        (["--count", "1000000000", "--length", "1000000"], "has room for"),
    ],
)
def test_synth_refuses_before_it_writes(tmp_path, options, cause):
    with pytest.raises(RffmError, match=cause):
        run_synth(tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
