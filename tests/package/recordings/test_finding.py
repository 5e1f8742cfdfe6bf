import gzip
import resource

import pytest

import rffm
from rffm.recordings import RecordingWarning, find_recordings, short_names
from tests.package.recordings.writers import INT16, chunk, fmt, riff, write, write_sigmf


def types(*arguments, **options):
    return [(found.path.name, found.datatype.name) for found in find_recordings(*arguments, **options)]


def test_a_folder_gives_each_capture_once(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in "README.md", ".DS_Store", "._a.cu8", "a.cu8", "deep/b.bin", "c.raw":
        write(tmp_path / name, bytes(8))
    write_sigmf(tmp_path / "c", bytes(8))
    write_sigmf(tmp_path / "d", bytes(8), dataset="other.bin")
    write(tmp_path / "e.bin", riff(fmt(), chunk(b"data", INT16)))
    (tmp_path / "link.cu8").symlink_to(tmp_path / "a.cu8")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    own = {"a.cu8": "cu8", "c.sigmf-data": "ci8", "other.bin": "ci8", "e.bin": "ci16_le"}
    expected = own | {"b.bin": "cu16_le", "c.raw": "cu16_le"}
    assert sorted(types([tmp_path, tmp_path / "deep"], "cu16_le")) == sorted(expected.items())
    assert dict(types([tmp_path], "cu16_le", force=True)) == dict.fromkeys(expected, "cu16_le") | {"e.bin": "ci16_le"}


@pytest.mark.filterwarnings("error")
def test_one_file_is_found_as_it_is_opened(tmp_path):
    path = write_sigmf(tmp_path / "a", bytes(8), [{"frequency": 5}], sample_rate=1e6)
    for found in rffm.open_recording(path, "cu16_le", 2e6, 0, 3), *find_recordings(path, "cu16_le", 2e6, 0, 3):
        assert (len(found), found.sample_rate, found.center_frequency, found.bandwidth) == (2, 2e6, 0, 3)
    assert find_recordings(found, sample_rate=7)[0].sample_rate == 7


def test_a_given_rate_always_wins_and_a_datatype_unless_it_fits_some_files(tmp_path):
    def found(**options):
        return [(x.datatype.name, x.sample_rate) for x in find_recordings(tmp_path, "cu16_le", 1e6, **options)]

    write(tmp_path / "a_250k.cu8", bytes(8))
    write(tmp_path / "b.wav", riff(fmt(), chunk(b"data", INT16)))
    with pytest.warns(RecordingWarning) as caught:
        assert found() == [("cu16_le", 1e6), ("ci16_le", 1e6)]
    replaced, fixed, rate = (str(warning.message) for warning in caught)
    assert "replaces what these state: a_250k.cu8 (cu8)" in replaced
    assert "header fixes theirs: b.wav (ci16_le)" in fixed
    assert "replaces what these state: a_250k.cu8 (250000.0), b.wav (48000.0)" in rate
    assert found(force=False) == [("cu8", 250e3), ("ci16_le", 48e3)]

    write(tmp_path / "c.raw", bytes(8))
    with pytest.warns(RecordingWarning) as caught:
        assert found() == [("cu8", 1e6), ("ci16_le", 1e6), ("cu16_le", 1e6)]
    assert [str(warning.message) for warning in caught] == [rate]
    assert found(force=False) == [("cu8", 250e3), ("ci16_le", 48e3), ("cu16_le", 1e6)]
    assert found(force=True) == [("cu16_le", 1e6), ("ci16_le", 1e6), ("cu16_le", 1e6)]


def test_short_names_tell_files_of_one_name_apart():
    names = {"/d/x/a.cu8": "x/a.cu8", "/d/y/z/a.cu8": "y/z/a.cu8", "/d/z/a.cu8": "d/z/a.cu8", "/d/b [m/m]": "b [m/m]"}
    assert short_names(names) == names
    assert short_names(["a", "x/a", "a"]) == {"a": "a", "x/a": "x/a"}


def test_two_descriptions_of_one_dataset_must_agree(tmp_path):
    for name in "ab":
        write_sigmf(tmp_path / name, bytes(8), dataset="x.bin")
    assert types(tmp_path) == [("x.bin", "ci8")]
    write_sigmf(tmp_path / "c", bytes(8), dataset="x.bin", datatype="cu8")
    with pytest.raises(rffm.RecordingError, match=r"c\.sigmf-meta: another file describes x\.bin differently"):
        find_recordings(tmp_path)


def test_a_search_counts_what_it_skips_and_names_what_may_be_captures(tmp_path):
    sound = riff(fmt(), chunk(b"data", INT16))
    audio = ["audio_98700000Hz_10-20-30_04-03-2025.wav", "gqrx_20250304_102030_98700000.wav", "noaa.wav"]
    mono = riff(fmt(channels=1), chunk(b"data", INT16))
    for name, data in {"a.bwf": sound, "b.xyz": sound, "c.sc16q11": INT16, "d.xyz": INT16, "e.png": INT16}.items():
        write(tmp_path / name, data)
    for name, data in ("README", "Zoë's captures".encode()), (audio[0], sound), (audio[1], sound), (audio[2], mono):
        write(tmp_path / name, data)
    with pytest.warns(RecordingWarning) as caught:
        assert [name for name, _ in types(tmp_path)] == ["a.bwf", "b.xyz", "c.sc16q11"]
    unknown, demodulated = (str(warning.message) for warning in caught)
    assert "skipped 6 files; d.xyz: an unknown format" in unknown
    assert f"{', '.join(audio)}: demodulated audio" in demodulated
    for path in tmp_path / audio[0], tmp_path / "*.wav":
        with pytest.raises(rffm.RecordingError, match="demodulated audio"):
            find_recordings(path)


def test_globs(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in "README", "a.cu8", "b[1].cs8", "deep/c.cu8", "d.xyz":
        write(tmp_path / name, bytes(8))
    assert types([tmp_path / "**" / "*.cu8"]) == [("a.cu8", "cu8"), ("c.cu8", "cu8")]
    assert types(tmp_path / "b[1].cs8") == [("b[1].cs8", "ci8")]
    assert len(types([f"{tmp_path}/*"])) == 3
    assert types([tmp_path / "*.xyz"], "ci8") == [("d.xyz", "ci8")]


def test_all_unreadable_files_are_listed(tmp_path):
    (tmp_path / "empty").mkdir()
    for name in "a.bin", "b.wav", "c.cu8":
        write(tmp_path / name, bytes(8))
    write(tmp_path / "d.cu8.gz", gzip.compress(bytes(8)))
    (tmp_path / "e.cu8").symlink_to(tmp_path / "gone")
    with pytest.raises(rffm.RecordingError) as caught:
        find_recordings([tmp_path, tmp_path / "missing", tmp_path / "empty", tmp_path / "*.cf32"])
    named = [line.split(": ")[0].removeprefix(f"{tmp_path}/") for line in str(caught.value).splitlines()]
    assert named == ["*.cf32", "a.bin", "b.wav", "d.cu8.gz", "e.cu8", "empty", "missing"]


def test_many_files_stay_within_the_limit_of_open_files(tmp_path):
    for number in range(300):
        write(tmp_path / f"{number}.cf32", b"\0\0\0\x3f\0\0\0\0")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert sum(recording.read()[0] for recording in find_recordings([tmp_path])) == 150
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
