import gzip
import json
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest

import rffm
from rffm.recordings import RecordingWarning, find_recordings, limits, storage
from rffm.recordings.finding import survey
from tests.package.recordings.writers import (
    INT16,
    PAIRS,
    SAMPLES,
    assert_holds,
    refused,
    sigmf_meta,
    tar,
    write,
    write_sigmf,
)

INT8 = PAIRS.astype("i1").tobytes()
WIDE = [f"c{number}_{order}" for number in ("i16", "u16", "i32", "u32", "f32", "f64") for order in ("le", "be")]


@pytest.mark.parametrize("datatype", ["cu8", "ci8", *WIDE])
def test_every_datatype(datatype, tmp_path):
    kind, bits = datatype[1], int(datatype[2:4])
    values = PAIRS / 128 if kind == "f" else (PAIRS + 128 * (kind == "u")) << (bits - 8)
    data = values.astype(f"{'>' if datatype.endswith('be') else '<'}{kind}{bits // 8}").tobytes()
    path = write_sigmf(tmp_path / "a", data, [{"sample_start": 0, "frequency": 0}], datatype=datatype, sample_rate=1e6)
    recording = rffm.open_recording(path)
    assert_holds(recording)
    assert (recording.datatype.name, recording.sample_rate, recording.center_frequency) == (datatype, 1e6, 0)
    assert recording.origins == ("SigMF metadata",) * 3


def test_an_archive_that_the_sigmf_library_wrote(tmp_path):
    sigmf = pytest.importorskip("sigmf")
    source = sigmf.fromfile(str(write_sigmf(tmp_path / "a", INT16, [{"sample_start": 0}], datatype="ci16_le")))
    source.archive(str(tmp_path / "b.sigmf"))
    assert_holds(rffm.open_recording(tmp_path / "b.sigmf"), source.read_samples())


def test_headers_between_captures_are_no_samples(tmp_path):
    captures = [
        {"sample_start": 100, "frequency": 1e6, "header_bytes": 3},
        {"sample_start": 110, "frequency": 2e6, "header_bytes": 1},
        {"sample_start": 130},
    ]
    stored = (PAIRS * 256).astype(">i2").tobytes()
    data = b"HHH" + stored[:40] + b"H" + stored[40:] + b"TT"
    write_sigmf(tmp_path / "a", data, captures, datatype="ci16_be", offset=100, trailing_bytes=2, dataset="a.dat")
    (recording,) = find_recordings([tmp_path])
    assert_holds(recording)
    assert_holds(rffm.open_recording(tmp_path / "a.dat"))
    assert recording.captures == ((0, 10, 1e6), (10, 20, 2e6), (30, 34, None))


def test_sdrangel_gives_lengths_and_no_starts(tmp_path):
    captures = [{"length": 24, "frequency": 1e6, "datetime": 5}, {"length": 40, "frequency": 2e6}]
    data = (PAIRS << 16).astype("<i4").tobytes()  # 24-bit values
    recording = rffm.open_recording(write_sigmf(tmp_path / "a", data, captures, datatype="ci32_le", version="0.0.2"))
    assert_holds(recording, SAMPLES / 256)
    assert recording.captures == ((0, 24, 1e6), (24, 40, 2e6))


def test_channels(tmp_path):
    path = write_sigmf(tmp_path / "a", INT8, num_channels=2)
    refused(path, "2 recordings .*channel 0; channel 1.*channel=")
    refused(path, "no such recording", channel=2)
    assert_holds(rffm.open_recording(path, channel=1), SAMPLES[1::2])
    first, second = find_recordings([tmp_path])
    assert_holds(first, SAMPLES[::2])
    assert first.group == second.group != rffm.open_recording(write_sigmf(tmp_path / "b", INT8)).group


def test_annotations(tmp_path):
    annotations = [
        {"sample_start": 102, "sample_count": 4, "label": " 2\xa0FSK", "freq_lower_edge": -1e3, "freq_upper_edge": 2e3},
        {"sample_start": 110, "comment": "to the end of its capture"},
        {"sample_start": 160, "sample_count": 9, "label": 7},
    ]
    path = write_sigmf(tmp_path / "a", INT8, [{"sample_start": 100}, {"sample_start": 132}], annotations, offset=100)
    with pytest.warns(RecordingWarning, match="1 of its annotations reach outside"):
        recording = rffm.open_recording(path)
    fields = (("core:comment", "to the end of its capture"),)
    expected = (2, 4, "2 FSK", 3e3, (), 500), (10, 22, None, None, fields, None), (60, 4, "7", None, (), None)
    assert recording.annotations == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_metadata_as_people_save_it(encoding, tmp_path):
    info = {"core:datatype": "ci8", "core:sample_rate": "2e6", "core:author": "Zoë"}
    metadata = {"global": info, "captures": {"core:frequency": 5}, "annotations": [{}]}
    text = json.dumps(metadata, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    recording = rffm.open_recording(write(write_sigmf(tmp_path / "a", INT8), text.encode(encoding)))
    assert (recording.sample_rate, recording.center_frequency, recording.annotations) == (2e6, 5, ())


@pytest.mark.parametrize(
    "metadata",
    [
        {"global": {"core_datatype": "ci8", "core_sample_rate": 2e6}, "captures": {"core_frequency": 5}},  # MATLAB
        {"global": {"core": {"datatype": "CI8", "offset": None}}, "capture": [{"sample_rate": 2e6, "frequency": 5}]},
        {"datatype": "cs8", "core:sample_rate": 2e6, "core:center_frequency": "5"},
    ],
)
def test_other_keys(metadata, tmp_path):
    recording = rffm.open_recording(write(write_sigmf(tmp_path / "a", INT8), json.dumps(metadata).encode()))
    assert (recording.datatype.name, recording.sample_rate, recording.center_frequency) == ("ci8", 2e6, 5)


@pytest.mark.parametrize(("declared", "actual"), [("cf64_le", "cf32_le"), ("cf32_le", "cf64_le")])
@pytest.mark.parametrize("rounded", [False, True])
def test_a_wrong_float_type_is_noticed(declared, actual, rounded, tmp_path):
    noise = np.random.default_rng(0).normal(size=256).view(complex)
    samples = noise.astype("c8" if rounded else "c16").astype("<c8" if actual == "cf32_le" else "<c16")
    path = write_sigmf(tmp_path / "a", samples.tobytes(), datatype=declared)
    refused(path, "Give the right datatype")
    assert_holds(rffm.open_recording(path, actual), samples.astype("c8"))
    assert_holds(find_recordings([tmp_path], actual, force=True)[0], samples.astype("c8"))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (b"{", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"<!DOCTYPE html>", "web page"),
        (b'{"global": {}}', "core:datatype"),
        (b'{"global": {"core:datatype": "cu8", "core:datatype": "ci8"}}', "twice"),
        (sigmf_meta(datatype="ci12"), "no SigMF datatype"),
        (sigmf_meta(datatype="ri16_le", num_channels=2), "real-valued"),
        (sigmf_meta(sample_rate="2,048"), "core:sample_rate.*2,048"),
        (sigmf_meta(num_channels=3), "each of 3 channels"),
        (sigmf_meta(num_channels=10**9), "1024"),
        (sigmf_meta([{"sample_start": 65}]), "cut short"),
        (sigmf_meta([], [{"sample_start": 65}]), "cut short"),
        (sigmf_meta([{"sample_start": 9}, {"sample_start": 0}]), "not in order"),
        (sigmf_meta([{"frequency": 1}, {"frequency": 2}]), "capture 1 has no core:sample_start"),
        (sigmf_meta([{"sdrangel:sample_rate": 1}, {"sdrangel:sample_rate": 2}]), "different sample rates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_metadata(metadata, message, tmp_path):
    refused(write(write_sigmf(tmp_path / "a", INT8), metadata), message)


@pytest.mark.filterwarnings("error")
def test_the_layout_of_oracle(tmp_path):
    samples = np.random.default_rng(0).normal(size=256).view(complex)
    sections = {
        "global": {"core:datatype": "cf32", "core:sample_rate": 5e6},
        "captures": [{"core:sample_start": 0, "frequency": 2.45e9}],
        "annotations": [{"core:sample_start": 0, "core:sample_count": 128, "core:description": "X310"}],
    }
    path = write(write_sigmf(tmp_path / "a", samples.tobytes()), json.dumps({"_metadata": sections}).encode())
    refused(path, "bytes do not fit the datatype cf32_le")
    assert_holds(found := rffm.open_recording(path, "cf64_le"), samples.astype("c8"))
    assert (found.sample_rate, found.center_frequency, found.annotations[0].label) == (5e6, 2.45e9, "X310")


@pytest.mark.parametrize(
    ("offset", "capture", "annotation", "start"),
    [(64, 0, 80, 16), (64, 0, 16, 16), (64, 64, 16, 16), (10, 10, 26, 16), (10, 0, 5, 5), (10, 0, 26, None)],
)
def test_each_reading_of_core_offset(offset, capture, annotation, start, tmp_path):
    notes = [{"sample_start": annotation, "sample_count": 4}]
    path = write_sigmf(tmp_path / "a", INT8, [{"sample_start": capture}], notes, offset=offset)
    if start is None:
        refused(path, "core:offset")
    else:
        assert rffm.open_recording(path).annotations[0][:2] == (start, 4)


@pytest.mark.parametrize(
    ("meta", "data", "fields"),
    [
        ("a.sigmf-meta", "a.dat", {}),
        ("a.cs16.sigmf-meta", "a.cs16", {}),
        ("a.json", "a.bin", {}),
        ("a.meta", "a.data", {}),
        ("a.json", "a.sigmf-data", {}),
        ("A.SIGMF-META", "A.SIGMF-DATA", {}),
        ("a.sigmf-meta", "a.xyz", {"dataset": "/home/me/a.xyz"}),
        ("a.sigmf-meta", "a.sigmf-data", {"dataset": "renamed.sigmf-data"}),
    ],
)
def test_odd_pairs(meta, data, fields, tmp_path):
    write(tmp_path / meta, sigmf_meta(sample_rate=1e6, **fields))
    write(tmp_path / data, INT8)
    for path in tmp_path, tmp_path / meta, tmp_path / data:
        (recording,), problems, notes, _ = survey(path)
        assert_holds(recording)
        assert (recording.sample_rate, problems, notes) == (1e6, [], [])
        assert bool(recording.warnings) == ("renamed" in str(fields))


@pytest.mark.parametrize(
    ("metadata", "rate"),
    [
        (None, None),
        (b"{", None),
        (sigmf_meta(sample_rate="2,048"), None),
        (sigmf_meta([{"frequency": "2.4 GHz"}], sample_rate=5), 5),
        (sigmf_meta([{"sample_start": 99}], [{"sample_start": -1}], sample_rate=5), 5),
    ],
)
def test_given_the_datatype_bad_metadata_is_only_a_warning(metadata, rate, tmp_path):
    path = write(tmp_path / "a.sigmf-data", INT8)
    if metadata:
        write(tmp_path / "a.sigmf-meta", metadata)
    refused(path, "or give the datatype")
    with pytest.warns(RecordingWarning, match="read without"):
        assert_holds(recording := find_recordings(tmp_path, "ci8")[0])
    assert recording.sample_rate == rate


def test_one_bad_annotation_leaves_the_others(tmp_path):
    good = {"sample_start": 7, "sample_count": 4, "label": "a", "f_lo": 10, "f_hi": 30}
    path = write_sigmf(tmp_path / "a", INT8, [], [good | {"sample_start": -1}, good, good | {"sample_count": "all"}])
    with pytest.warns(RecordingWarning, match="annotations.0.core:sample_start"):
        assert [x[:4] for x in rffm.open_recording(path, "ci8").annotations] == [(7, 4, "a", 20)]


def test_a_frequency_does_not_spread_over_a_bad_capture(tmp_path):
    path = write_sigmf(
        tmp_path / "a", INT8, [{"sample_start": 0, "frequency": 1}, {"sample_start": "x", "frequency": 2}]
    )
    with pytest.warns(RecordingWarning):
        assert rffm.open_recording(path, "ci8").captures == ((0, 64, None),)


def test_a_header_never_passes_for_samples(tmp_path):
    refused(write_sigmf(tmp_path / "a", INT8, [{"header_bytes": "some"}]), "header_bytes", datatype="ci8")
    refused(write_sigmf(tmp_path / "b", b"RIFF\0\0\0\0WAVE" + INT8), "starts as a WAV file")


def test_half_a_pair(tmp_path):
    refused(write(tmp_path / "a.sigmf-data", INT8), "a.sigmf-meta, is missing")
    refused(write(tmp_path / "b.sigmf-meta", sigmf_meta()), "b.sigmf-data, is missing")
    refused(write(tmp_path / "c.sigmf", tar({"c.sigmf-meta": sigmf_meta()})), "c.sigmf-data, is missing")
    refused(write(tmp_path / "d.sigmf", tar({"d.sigmf-data": INT8})), "metadata of d.sigmf-data is missing")


MEMBERS = {
    "x/x.sigmf-data": INT8,
    "x/x.sigmf-meta": sigmf_meta(),
    "x/._x.sigmf-meta": b"\0\5",
    "../y.sigmf-meta": sigmf_meta(datatype="ci16_le"),
    "../y.sigmf-data": INT16[:32],
}


def write_archive(path):
    if path.suffix != ".zip":
        return write(path, tar(MEMBERS, path.name.partition(".sigmf.")[2]))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in MEMBERS.items():
            archive.writestr(name, data)
    return path


def test_archives(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for extension in ".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip":
        path = write_archive(tmp_path / f"a{extension}")
        assert_holds(rffm.open_recording(path, member="x"))
        y, x = find_recordings(path)
        assert_holds(y, SAMPLES[:8])
        assert x.group != y.group
    assert any(scratch.iterdir())
    del x, y
    storage.opened.cache_clear()
    assert not any(scratch.iterdir())
    refused(path, "2 recordings .*member=")


@pytest.mark.parametrize(
    ("extension", "size"), [(".sigmf", 600), (".sigmf", 2048), (".sigmf.gz", -6), (".sigmf.xz", 99), (".sigmf.zip", 99)]
)
def test_an_archive_that_is_cut_short(extension, size, tmp_path):
    path = write_archive(tmp_path / f"a{extension}")
    refused(write(path, path.read_bytes()[:size]), "cut short")


def test_limits(tmp_path, monkeypatch):
    with write_sigmf(tmp_path / "a", INT8).open("r+b") as file:
        file.truncate(limits.METADATA_BYTES + 1)
    refused(tmp_path / "a.sigmf-meta", "limit of 64 MiB")
    for kind, message in (tarfile.REGTYPE, "limit of 4 GiB"), (tarfile.XHDTYPE, "limit of 64 MiB"):
        header = tarfile.TarInfo("b.sigmf-data")
        header.size, header.type = limits.EXPANDED_BYTES + 1, kind
        refused(write(tmp_path / "b.sigmf.gz", gzip.compress(header.tobuf())), message)
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 200)
    refused(write_archive(tmp_path / "c.sigmf.zip"), "expands to more")
    monkeypatch.setattr(limits, "ARCHIVE_MEMBERS", 4)
    refused(write_archive(tmp_path / "c.sigmf"), "limit of 4 members")


def test_what_is_written_reads_back(tmp_path):
    captures = [{"sample_start": 0, "datetime": "2025-03-04T10:20:30Z"}, {"sample_start": 32, "frequency": 1e9}]
    source = rffm.open_recording(write_sigmf(tmp_path / "a", INT8, captures, sample_rate=1e6))
    with rffm.recordings.write_sigmf(tmp_path / "b.sigmf-meta", source, {"core:author": "me"}) as annotations:
        annotations.add(0, 8, "x", {"rffm:snr_db": 3})
        annotations.add(40, 8, "y", band=(-1e3, 2e3))
    copy, metadata = rffm.open_recording(tmp_path / "b.sigmf-meta"), json.loads((tmp_path / "b.sigmf-meta").read_text())
    assert_holds(copy)
    assert (copy.captures, copy.datetimes) == (source.captures, {0: "2025-03-04T10:20:30Z"})
    assert copy.annotations == ((0, 8, "x", 9e5, (("rffm:snr_db", 3),), 0), (40, 8, "y", 3e3, (), 1e9 + 500))
    assert [x["core:frequency"] for x in metadata["captures"]] == [0, 1e9]  # IQEngine needs one
    assert [x["core:freq_lower_edge"] for x in metadata["annotations"]] == [-4.5e5, 1e9 - 1e3]
    with rffm.recordings.write_sigmf(tmp_path / "c.sigmf-data", SAMPLES.astype("c16").reshape(2, 4, 8)):
        pass
    assert_holds(rffm.open_recording(tmp_path / "c.sigmf-meta"))
