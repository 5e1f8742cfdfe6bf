"""BLUE, NumPy and MATLAB."""

import struct

import numpy as np
import pytest
import scipy.io

import rffm
from rffm.recordings import RecordingWarning, find_recordings, limits
from tests.package.recordings.writers import PAIRS, SAMPLES, assert_holds, blue, npy, refused, write, write_mat73


@pytest.mark.parametrize(("head", "body"), ["<<", "><", "<>"])
@pytest.mark.parametrize(("form", "code"), [(b"CB", "i1"), (b"CI", "i2"), (b"CX", "i8"), (b"CF", "f4"), (b"CD", "f8")])
def test_blue(form, code, head, body, tmp_path):
    values = PAIRS / 128 if code[0] == "f" else PAIRS << (8 * int(code[1]) - 8)
    write(tmp_path / "a.tmp", blue(values.astype(body + code).tobytes(), form, head, body, frequency=9e8))
    write(tmp_path / "other.tmp", b"of some other program")
    (recording,) = find_recordings([tmp_path])
    assert_holds(recording)
    assert (recording.sample_rate, recording.center_frequency) == (2**20, 9e8)


def test_detached_blue(tmp_path):
    path = write(tmp_path / "a.prm", blue(SAMPLES.tobytes(), detached=True))
    refused(path, "a.det, is missing")
    write(tmp_path / "a.det", SAMPLES.tobytes())
    assert_holds(rffm.open_recording(path))


FIELDS = SAMPLES.view([("i", "<f4"), ("q", "<f4")])


@pytest.mark.parametrize(
    "array", [SAMPLES, FIELDS, SAMPLES.astype(">c16"), SAMPLES[None], np.asfortranarray(SAMPLES[:, None])]
)
def test_npy(array, tmp_path):
    assert_holds(rffm.open_recording(write(tmp_path / "a.npy", npy(array))))
    refused(tmp_path / "a.npy", "Give no datatype", datatype="ci8")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.tmp", blue(bytes(8), b"SF"), "real-valued"),
        ("a.tmp", blue(bytes(8), units=3), "no unbroken series"),
        ("a.tmp", blue(bytes(8), kind=3000), "no unbroken series"),
        ("a.tmp", blue(bytes(800))[:999], "cut short"),
        ("a.npy", npy(PAIRS), "no complex vector"),
        ("a.npy", npy(np.array([{}])), "no complex vector"),
        ("a.npy", npy(SAMPLES.reshape(8, 8)), "which axis"),
        ("a.npy", npy(SAMPLES)[:-8], "cut short"),
        ("a.npy", npy(SAMPLES) * 2, "more bytes follow"),
        ("a.npz", b"PK", "cannot be read as a zip"),
        ("a.mat", b"MATLAB 5.0", "no header of MATLAB 5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(name, data, message, tmp_path):
    refused(write(tmp_path / name, data), message)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("shape", [(1, 64), (64, 1)])
def test_a_mat_that_says_7_0_and_is_hdf5(shape, options, tmp_path):
    assert_holds(rffm.open_recording(write_mat73(tmp_path / "a.mat", {"x": SAMPLES.reshape(shape)}, **options)))


@pytest.mark.parametrize("options", [{}, {"do_compression": True}])
def test_an_older_mat(options, tmp_path):
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"x": SAMPLES, "y": SAMPLES[:9, None].astype(complex), "fs": 1e6, "note": "a"}, **options)
    refused(path, "2 recordings .*x; y")
    assert_holds(rffm.open_recording(path, member="x"))
    x, y = find_recordings([path])
    assert_holds(y, SAMPLES[:9])
    assert (x.group, x.sample_rate) == (y.group, None)


@pytest.mark.parametrize("order", "<>")
def test_a_mat_stores_whole_doubles_in_narrower_types(order, tmp_path):
    def element(kind, data):
        return struct.pack(f"{order}II", kind, len(data)) + data + bytes(-len(data) % 8)

    header = b"MATLAB 5.0".ljust(124) + struct.pack(f"{order}HH", 0x100, 0x4D49)
    start = element(6, struct.pack(f"{order}II", 0x806, 0)) + element(5, struct.pack(f"{order}ii", 1, 2))
    start += element(1, b"signal") + element(2, bytes([1, 200]))
    imaginary = struct.pack(f"{order}hh", -300, 4)
    path = write(tmp_path / "a.mat", header + element(14, start + element(3, imaginary)))
    assert rffm.open_recording(path).read().tolist() == [1 - 300j, 200 + 4j]
    refused(write(path, header + element(14, start + element(255, imaginary))), "cannot be read")  # crashes SciPy


def test_structs_are_searched_where_nothing_else_holds_samples(tmp_path):
    path, settings = tmp_path / "a.mat", {"taps": SAMPLES[:3], "empty": []}
    scipy.io.savemat(path, {"x": SAMPLES, "settings": settings})
    assert_holds(rffm.open_recording(path))
    scipy.io.savemat(path, {"rx": {"fs": 1e6, "none": [], "data": {"iq": SAMPLES}}}, do_compression=True)
    assert_holds(rffm.open_recording(path, member="rx/data/iq"))
    scipy.io.savemat(path, {"set": {"X": SAMPLES.reshape(4, 16), "labels": ["b", "a", "a", "b"]}})
    assert rffm.open_recording(path).examples.labels.tolist() == [1, 0, 0, 1]
    assert_holds(rffm.open_recording(write_mat73(tmp_path / "b.mat", {"rx/iq": SAMPLES[None]})))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_real_pairs_are_i_and_q_by_their_name_or_the_datatype(axes, order, tmp_path):
    pairs = (PAIRS / 128).transpose(axes).astype("f4", order)
    refused(write(tmp_path / "a.npy", npy(pairs)), "give the datatype cf32_le")
    assert_holds(find_recordings(tmp_path, "cf32_le")[0])
    scipy.io.savemat(tmp_path / "b.mat", {"iq": pairs})
    assert_holds(rffm.open_recording(tmp_path / "b.mat"))


def test_a_mat_with_other_shapes(tmp_path, monkeypatch):
    path = tmp_path / "a.mat"
    refused(write_mat73(path, {}), "no complex vector")
    refused(write_mat73(path, {"m": SAMPLES.reshape(8, 8)}), "which axis of m")
    scipy.io.savemat(path, {"x": SAMPLES, "m": SAMPLES.reshape(8, 8)})
    with pytest.warns(RecordingWarning, match="axis of m"):
        assert_holds(rffm.open_recording(path))
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 99)
    refused(path, "-v7.3")
