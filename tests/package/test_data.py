import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import rffm
from rffm import signals
from rffm.data import open_data
from tests.support import toy_config

WINDOW = 36


def noise(*shape):
    return torch.randn(shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))


def write_noise(folder, lengths):
    for number, length in enumerate(lengths):
        (noise(length) + number).numpy().tofile(folder / f"{number}.cf32")
    return [folder]


def test_preparation_by_hand():
    batch = rffm.prepare_batch([[0j, 0j, 3 + 4j, 0j, 5j, 99j]], 2, lengths=[5], metadata=[[1e6, 0, None]])
    first, second = (25 / 4) ** 0.5, (50 / 5) ** 0.5
    assert_close(batch.patches[0], torch.tensor([[0, 0, 0, 0], [3 / first, 4 / first, 0, 0], [0, 5 / second, 0, 0]]))
    assert batch.element_mask.flatten().tolist() == [True] * 10 + [False] * 2
    assert batch.metadata_mask.tolist() == [[True, True, False]]


@given(st.integers(-30, 30), st.integers(1, 40), st.integers(1, 9))
def test_gain_does_not_matter(exponent, size, patch_size):
    scaled, plain = (rffm.prepare_batch(noise(2, size) * gain, patch_size) for gain in (10.0**exponent, 1))
    assert_close(scaled.patches, plain.patches)


def test_a_non_finite_sample_is_not_hidden():
    samples = noise(1, 8)
    samples[0, 5] = torch.inf
    assert not rffm.prepare_batch(samples, 4).patches.isfinite().all()


@pytest.mark.parametrize("recorded", [False, True])
def test_an_example_depends_only_on_seed_step_and_place(recorded, tmp_path):
    paths = write_noise(tmp_path, [500] * 6) if recorded else []

    def batch(step, **changes):
        return open_data(paths, toy_config(data__sample_rate=1e6, **changes))[0].at(step)

    large = batch(7, data__batch_size=20)
    assert_close(batch(7).patches, large.patches[:3])
    assert torch.equal(batch(7).metadata_mask, large.metadata_mask[:3])
    assert not torch.equal(batch(7).patches, batch(8).patches)
    assert not torch.equal(batch(7).patches, batch(7, seed=1).patches)


def test_recordings_are_held_out_whole(tmp_path):
    training, validation = open_data(write_noise(tmp_path, [100] * 20), toy_config())
    kept, held = ({span.recording.path for span in side.source.spans} for side in (training, validation))
    assert (len(kept), len(held), kept & held) == (18, 2, set())


def test_a_lone_recording_is_split_by_time_with_a_gap(tmp_path):
    training, validation = open_data(write_noise(tmp_path, [1000]), toy_config())
    assert [(span.start, span.length) for span in training.source.spans] == [(0, 900 - WINDOW)]
    assert [(span.start, span.length) for span in validation.source.spans] == [(900, 100)]
    last = training.source.windows(np.array([[1 - 1e-12, 1 - 1e-12]])).samples[0]
    np.testing.assert_array_equal(last, noise(1000)[900 - 2 * WINDOW : 900 - WINDOW])


def test_short_recordings_are_padded_and_hopeless_ones_refused(tmp_path):
    training, validation = open_data(write_noise(tmp_path, [10, 4]), toy_config())
    assert training.at(1).element_mask.sum((1, 2)).tolist() == [20] * 3
    assert validation is None
    with pytest.raises(rffm.RecordingError, match="nothing to predict"):
        open_data([tmp_path / "1.cf32"], toy_config())


def test_a_window_has_one_frequency_and_training_drops_fields(tmp_path):
    (tmp_path / "a.sigmf-data").write_bytes(bytes([9, 0]) * 500 + bytes([0, 9]) * 500)
    (tmp_path / "a.sigmf-meta").write_text(
        '{"global": {"core:datatype": "ci8", "core:sample_rate": 5},'
        ' "captures": [{"core:sample_start": 0, "core:frequency": 0}, {"core:sample_start": 500}]}'
    )
    config = toy_config(data__batch_size=400, data__sample_rate=77, data__center_frequency=1)
    training, validation = (side.at(1) for side in open_data([tmp_path], config))
    assert (training.patches == training.patches[:, :1]).all()
    known = training.metadata_mask[:, 1]
    assert torch.equal(training.metadata[known, 1].float(), training.patches[known, 0, 1])
    assert training.metadata_mask.float().mean(0).tolist() == pytest.approx([0.8, 0.8, 0], abs=0.06)
    assert validation.metadata_mask[:, :2].all()
    assert (validation.metadata[:, 0] == 5).all()


@pytest.mark.parametrize("name", signals.MODULATIONS)
def test_generated_signals_carry_their_symbols(name):
    """At 8 samples a symbol and 30 dB, with no offset in time or carrier."""
    draws = torch.rand(1, signals.draws_needed(2048), generator=torch.Generator().manual_seed(0))
    draws[0, :6] = torch.tensor(
        [(list(signals.MODULATIONS).index(name) + 0.5) / len(signals.MODULATIONS), 0, 0, 0.5, 0, 1]
    )
    x, symbols = signals.generate(draws, 2048)[0], signals.MODULATIONS[name]
    sent = symbols[(draws[0, 6 + 32 : 6 + 32 + 256] * 16).long() % len(symbols)]
    if "FSK" in name:
        received = (x[2::8] * x[1::8].conj()).angle() * 8 / torch.pi + 0j
    else:
        response = signals.modulations._root_raised_cosine(torch.fft.fftfreq(2048) * 8)
        received = torch.fft.ifft(torch.fft.fft(x) * response)[::8]
        received *= sent.norm() / received.norm()
    decided = symbols[(received[:, None] - symbols).abs().argmin(1)]
    assert torch.equal(decided[4:-4], sent[4:-4])
    assert float(x.abs().square().mean()) == pytest.approx(1, abs=0.01)
