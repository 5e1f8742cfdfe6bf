import os
import pickle
import tracemalloc

import h5py
import numpy as np
import pytest

import rffm
from rffm.recordings import RecordingWarning, find_recordings, limits
from tests.package.recordings.writers import (
    assert_holds,
    python2_pickle,
    radioml2016,
    refused,
    write,
    write_radioml2018,
)


def assert_is_2016(recording):
    assert_holds(recording)
    examples = recording.examples
    assert (examples.length, examples.classes, len(recording.captures)) == (16, ("BPSK", "QPSK"), 1)
    assert (examples.labels.tolist(), examples.snr.tolist()) == ([0, 0, 0, 1], [-20, -20, 18, 2])


@pytest.mark.parametrize("name", ["a.dat", "a.pkl"])
def test_a_python_2_pickle(name, tmp_path):
    write(tmp_path / name, python2_pickle(radioml2016()))
    (recording,) = find_recordings([tmp_path], "ci8", force=True)
    assert_is_2016(recording)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("text", [str, str.encode])
def test_a_pickle_saved_again_by_python_3(text, protocol, tmp_path):
    groups = {(text(name), np.int64(snr)): array for (name, snr), array in radioml2016().items()}
    assert_is_2016(rffm.open_recording(write(tmp_path / "a.dat", pickle.dumps(groups, protocol))))


def test_a_pickle_runs_nothing(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    refused(write(tmp_path / "a.pkl", pickle.dumps(Maker())), "mkdir.*runs no pickled code")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1], "no dict"),
        ({}, "no dict"),
        ({"a": 1}, "another form"),
        ({("a", 0): np.array([None])}, "an array of"),
        ({("a", 0): np.ones((1, 2, 4)), ("b", 0): np.ones((1, 2, 8))}, "different lengths"),
        (dict.fromkeys([("a", snr) for snr in range(20)], np.ones((1, 2, 8))), "expands to more"),
    ],
)
def test_other_pickles(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 1000)
    refused(write(tmp_path / "a.pkl", pickle.dumps(content)), message)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"chunks": (1, 8, 1), "compression": "gzip"}])
def test_2018_has_the_corrected_class_order(options, tmp_path):
    path = write_radioml2018(tmp_path / "a.hdf5", **options)
    recording = rffm.open_recording(path)
    assert_holds(recording)
    examples = recording.examples
    assert [examples.classes[label] for label in examples.labels] == ["OOK", "QPSK", "QPSK", "OQPSK"]
    assert (examples.length, examples.snr.tolist()) == (16, [-20, 0, 2, 30])
    (tmp_path / "classes.txt").write_text(f"classes = {list(examples.classes)}")
    rffm.open_recording(path)
    (tmp_path / "classes.txt").write_text("classes = ['32PSK',\n '16APSK',\n '32QAM']")
    with pytest.warns(RecordingWarning, match="corrected order"):
        assert rffm.open_recording(path).examples.classes == examples.classes


def test_2018_is_not_loaded(tmp_path):
    count = 200_000
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", (count, 1024, 2), "<f4", fill_time="never")[-1] = 1
        file["Y"], file["Z"] = np.eye(24, dtype="i1")[np.arange(count) % 24], np.zeros((count, 1), "i1")
    tracemalloc.start()
    recording = rffm.open_recording(tmp_path / "a.h5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert (recording.read(len(recording) - 1).tolist(), recording.examples.labels[-1]) == ([1 + 1j], (count - 1) % 24)


def test_other_hdf5(tmp_path):
    path = write_radioml2018(tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        file["Y"][2, 7] = 1
    refused(path, "row 2 of Y is not one-hot")
    with h5py.File(path, "r+") as file:
        del file["Y"]
        file["Y"] = h5py.ExternalLink(str(write_radioml2018(tmp_path / "b.h5")), "Y")
    refused(path, "which axis of X")
    refused(write(path, path.read_bytes()[:-99]), "cut short")
