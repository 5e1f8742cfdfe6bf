import json
import resource

import numpy as np
import pytest

import rffm
from rffm.recordings import find_recordings
from tests.support import SHARED, needs_recordings


def write_sigmf(stem, data, captures=(), **fields):
    def core(values):
        return {f"core:{key}": value for key, value in values.items()}

    metadata = {"global": core({"datatype": "ci8", "version": "1.0.0"} | fields), "captures": [*map(core, captures)]}
    stem.with_suffix(".sigmf-meta").write_text(json.dumps(metadata | {"annotations": []}))
    stem.with_name(fields.get("dataset", f"{stem.name}.sigmf-data")).write_bytes(data)
    return stem.with_suffix(".sigmf-meta")


@pytest.mark.parametrize("datatype", ["cu8", "ci8", "ci16_le", "ci16_be", "cu16_le", "ci32_le", "cu32_be", "cf32_le"])
def test_datatypes_equal_the_sigmf_library(datatype, tmp_path):
    sigmf, generator = pytest.importorskip("sigmf"), np.random.default_rng(0)
    data = generator.normal(size=64).astype("<f4").tobytes() if "f" in datatype else generator.bytes(256)
    path = write_sigmf(tmp_path / "a", data, [{"sample_start": 0, "frequency": 0}], datatype=datatype, sample_rate=1e6)
    expected, recording = sigmf.fromfile(str(path)).read_samples(), rffm.open_recording(path)
    assert (len(recording), recording.sample_rate, recording.center_frequency) == (len(expected), 1e6, 0)
    assert recording.read(3, 9).dtype == np.complex64
    np.testing.assert_allclose(recording.read(3, 9), expected[3:12], atol=1e-7)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.CU8", np.array([192, 96], "u1")),
        ("a.complex16u", np.array([192, 96], "u1")),
        ("a.cs8", np.array([64, -32], "i1")),
        ("a.complex32s", np.array([16384, -8192], "<i2")),
        ("a.c32", np.array([2**30, -(2**29)], "<i4")),
        ("a.cfile", np.array([0.5, -0.25], "<f4")),
        ("a.cf64", np.array([0.5, -0.25], "<f8")),
    ],
)
def test_the_extension_gives_the_type(name, stored, tmp_path):
    stored.tofile(tmp_path / name)
    recording = rffm.open_recording(tmp_path / name)
    assert recording.read(0, 1).tolist() == [0.5 - 0.25j]
    assert (len(recording), recording.sample_rate, recording.center_frequency) == (1, None, None)


def test_arguments_win(tmp_path):
    path = write_sigmf(tmp_path / "a", bytes([192, 96]), [{"frequency": 5}], sample_rate=1)
    recording = rffm.open_recording(path.with_suffix(".sigmf-data"), "cu8", 2e6, 0, 3e3)
    assert (recording.sample_rate, recording.center_frequency, recording.bandwidth) == (2e6, 0, 3e3)
    assert recording.read().tolist() == [0.5 - 0.25j]


def test_captures_with_headers_and_an_offset(tmp_path):
    captures = [
        {"sample_start": 100, "frequency": 1e6, "header_bytes": 3},
        {"sample_start": 102, "frequency": 2e6, "header_bytes": 1},
    ]
    data = b"HHH" + bytes([1, 0, 2, 0]) + b"H" + bytes([3, 0, 4, 0]) + b"TT"
    write_sigmf(tmp_path / "a", data, captures, offset=100, trailing_bytes=2, dataset="a.dat")
    (recording,) = find_recordings([tmp_path])
    assert (recording.read(1, 3) * 128).tolist() == [2, 3, 4]
    assert (len(recording.read(4, 0)), len(rffm.open_recording(tmp_path / "a.dat"))) == (0, 4)
    assert [capture.center_frequency for capture in recording.captures] == [1e6, 2e6]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.bin", bytes(8), "does not say how the samples are stored"),
        ("a.cs16", bytes(6), "cut short"),
        ("a.cu8", b"", "no samples"),
        ("a.f32", bytes(8), "real-valued"),
        ("a.cf32", b"BLUEEEEI", "neither"),
        ("a.wav", bytes(8), "neither"),
        ("a.cu8", b"\n<!DOCTYPE html>", "web page"),
        ("a.cu8", b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("a.sigmf-data", bytes(8), "No such file.*a.sigmf-meta"),
        ("a.sigmf-meta", b"{", "not JSON"),
        ("a.sigmf-meta", b"[" * 100_000, "not JSON"),
        ("a.sigmf-meta", b'{"global": {}}', "core:datatype"),
        ("a.sigmf-meta", b'{"global": {"core:datatype": "cu8", "core:datatype": "ci8"}}', "twice"),
        ("a.sigmf-meta", b'{"global": {"core:datatype": "cu8"}}', "No such file.*a.sigmf-data"),
        ("a.sigmf-meta", b'{"global": {"core:datatype": "ci16"}}', "no SigMF datatype"),
        ("a.sigmf-meta", b'{"global": {"core:datatype": "cu8", "core:num_channels": 2}}', "2 channels"),
        ("a.sigmf-meta", b'{"global": {"core:datatype": "cu8", "core:dataset": "../b"}}', "same folder"),
        ("a.cf32", np.array([0, 0, 1, np.nan], "<f4").tobytes(), "sample 1 is NaN"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_named(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(rffm.RecordingError, match=f"{name}: .*{message}"):
        rffm.open_recording(tmp_path / name).read()


def test_a_read_outside_the_recording_is_refused(tmp_path):
    recording = rffm.open_recording(write_sigmf(tmp_path / "a", bytes(8)))
    for start, count in (-1, 2), (3, 2), (2, -1):
        with pytest.raises(rffm.RecordingError, match="not among its 4"):
            recording.read(start, count)


def test_offsets_past_32_bits(tmp_path):
    with (tmp_path / "a.cs16").open("wb") as file:
        file.seek(4 * 2_000_000_000)
        file.write(bytes([0, 64, 0, 0]))
    recording = rffm.open_recording(tmp_path / "a.cs16")
    assert recording.read(np.int32(2_000_000_000), 1).tolist() == [0.5]
    with pytest.raises(rffm.RecordingError, match="must be integers"):
        recording.read(0, 1.5)


def test_a_folder_gives_each_capture_once(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in "README.md", ".DS_Store", "._a.cu8", "a.cu8", "deep/b.data", "c.raw":
        (tmp_path / name).write_bytes(bytes(8))
    write_sigmf(tmp_path / "c", bytes(8))
    (tmp_path / "link.cu8").symlink_to(tmp_path / "a.cu8")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    found = find_recordings([tmp_path, tmp_path / "deep"], datatype="ci16_le")
    types = {"a.cu8": "cu8", "b.data": "ci16_le", "c.raw": "ci16_le", "c.sigmf-data": "ci8"}
    assert sorted((recording.path.name, recording.datatype.name) for recording in found) == list(types.items())


def test_all_unreadable_files_are_listed(tmp_path):
    with pytest.raises(rffm.RecordingError, match="no SigMF pair or headerless"):
        find_recordings([tmp_path])
    for name in "a.bin", "b.wav", "c.cu8":
        (tmp_path / name).write_bytes(bytes(8))
    with pytest.raises(rffm.RecordingError, match=r"a\.bin: .*\n.*b\.wav: .*\n.*missing: No such file"):
        find_recordings([tmp_path, tmp_path / "missing"])


def test_many_files_stay_within_the_limit_of_open_files(tmp_path):
    for number in range(400):
        (tmp_path / f"{number}.cs8").write_bytes(bytes([64, 0]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert sum(recording.read()[0] for recording in find_recordings([tmp_path])) == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@needs_recordings
def test_real_files_give_their_answer_or_a_refusal():
    manifest, read = json.loads((SHARED / "manifest.json").read_text()), 0
    for entry in manifest["formats"] + manifest.get("rewrapped", []):
        try:
            recording = rffm.open_recording(SHARED / entry["path"])
        except rffm.RecordingError:
            continue
        samples, read = recording.read().astype(np.complex128), read + 1
        assert len(samples) == entry["num_samples"], entry["path"]
        np.testing.assert_allclose(samples[:4], [complex(*pair) for pair in entry["first_samples"]], rtol=1e-6)
        assert np.mean(np.abs(samples) ** 2) == pytest.approx(entry["mean_power"], rel=1e-5)
        assert recording.sample_rate in (None, entry["sample_rate"])
        assert recording.center_frequency in (None, entry["center_frequency"])
    assert read >= 14
