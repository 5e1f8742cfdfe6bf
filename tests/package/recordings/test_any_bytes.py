"""Whatever a file holds, it gives recordings that can be read, or a RecordingError that names it."""

import contextlib
import io
import pickle

import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

import rffm
from rffm.recordings import find_recordings, storage
from rffm.recordings.names import parse_name
from tests.package.recordings import writers as w

pytestmark = pytest.mark.filterwarnings("ignore")


def old_mat(_):
    buffer = io.BytesIO()
    scipy.io.savemat(buffer, {"x": w.SAMPLES[:6].reshape(2, 3), "y": ["a", "b"], "fs": 1.0})
    return b"MATLAB 5.0".ljust(116) + buffer.getvalue()[116:]  # without the date, so that the test repeats


VALID = {
    "a.cf32": lambda _: w.SAMPLES.tobytes(),
    "a.wav": lambda _: w.riff(w.fmt(), w.chunk(b"auxi", bytes(48)), *[w.chunk(b"data", w.INT16[:24])] * 2),
    "a.tmp": lambda _: w.blue(w.SAMPLES.tobytes(), frequency=1e6),
    "a.npy": lambda _: w.npy(w.SAMPLES[:4]),
    "a.out": lambda _: (w.gnuradio_header(16, frequency=1e6) + w.INT16[:16]) * 2,
    "a.coco": lambda _: w.tar({"x": w.SAMPLES.tobytes()}, "bz2"),
    "a.sigmf": lambda _: w.tar({"a.sigmf-meta": w.sigmf_meta(), "a.sigmf-data": w.INT16})[:3072],
    "a.dat": lambda _: w.python2_pickle(w.radioml2016()),
    "a.pkl": lambda _: pickle.dumps(w.radioml2016(), 5),
    "a.h5": lambda path: w.write_radioml2018(path).read_bytes(),
    "a.mat": old_mat,
    "b.mat": lambda path: w.write_mat73(path, {"x": w.SAMPLES[None]}, compression="gzip").read_bytes(),
}


def check(path):
    try:
        recordings = find_recordings([path])
    except rffm.RecordingError as error:
        assert path.name in str(error)
        return
    for recording in recordings:
        assert sum(capture.length for capture in recording.captures) == len(recording) > 0
        assert all(0 <= note.start < note.start + note.length <= len(recording) for note in recording.annotations)
        count = min(len(recording), 999)
        with contextlib.suppress(rffm.RecordingError):
            assert recording.read(len(recording) - count).shape == (count,)
    storage.opened.cache_clear()  # the next example overwrites the file


@pytest.mark.parametrize("name", VALID)
def test_damaged_files(name, tmp_path):
    valid = VALID[name](tmp_path / name)
    places = st.integers(0, len(valid) - 1)

    @settings(max_examples=16)
    @given(st.lists(st.tuples(places, st.binary(min_size=1, max_size=4)), max_size=4), st.none() | places, st.binary())
    def damage(edits, cut, tail):
        data = bytearray(valid)
        for at, new in edits:
            data[at : at + len(new)] = new
        check(w.write(tmp_path / name, data if cut is None else data[:cut] + tail))

    damage()


def test_any_sigmf_fields(tmp_path):
    small = st.integers(0, 16).map(lambda number: 4 * number)
    values = st.one_of(small, st.integers(), st.floats(), st.text(max_size=4), st.booleans(), st.none())

    def fields(*keys):
        return st.dictionaries(st.sampled_from(keys), small) | st.dictionaries(st.sampled_from(keys), values)

    @settings(max_examples=25)
    @given(
        fields("offset", "trailing_bytes", "num_channels", "sample_rate", "dataset", "datatype"),
        st.lists(fields("sample_start", "header_bytes", "frequency", "length"), max_size=3),
        st.lists(fields("sample_start", "sample_count", "label", "freq_lower_edge"), max_size=2),
    )
    def vary(info, captures, annotations):
        check(w.write(tmp_path / "a.sigmf-meta", w.sigmf_meta(captures, annotations, **info)))

    w.write(tmp_path / "a.sigmf-data", w.INT16)
    vary()


@given(st.lists(st.sampled_from([*"_-.,0kMg", "433", "9" * 400, "Hz", "sps", "\u0663"])).map("".join))
def test_any_name(stem):
    rate, frequency = parse_name(stem)
    assert (rate is None or 0 < rate < 1e22) and (frequency is None or 0 <= frequency < 1e22)
