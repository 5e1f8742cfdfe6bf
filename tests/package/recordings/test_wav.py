import struct

import numpy as np
import pytest

import rffm
from rffm.recordings import RecordingWarning, limits
from tests.package.recordings.writers import INT16, PAIRS, SAMPLES, assert_holds, chunk, fmt, refused, riff, write

pytestmark = pytest.mark.filterwarnings("error")
DATA = chunk(b"data", INT16)


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(
    ("bits", "tag", "stored"),
    [
        (8, 1, (PAIRS + 128).astype("u1")),
        (16, 1, (PAIRS << 8).astype("<i2")),
        (24, 1, (PAIRS << 16).astype("<i4").view("u1").reshape(-1, 4)[:, :3]),
        (32, 1, (PAIRS << 24).astype("<i4")),
        (32, 3, (PAIRS / 128).astype("<f4")),
        (64, 3, (PAIRS / 128).astype("<f8")),
    ],
)
def test_every_depth_among_other_chunks(bits, tag, stored, extensible, tmp_path):
    chunks = chunk(b"JUNK", bytes(27)), fmt(bits, tag, 2, extensible), chunk(b"data", stored.tobytes())
    recording = rffm.open_recording(write(tmp_path / "a.wav", riff(*chunks, chunk(b"LIST", b"INFO"))))
    assert_holds(recording)
    assert (recording.sample_rate, recording.center_frequency) == (48000, None)


@pytest.mark.parametrize(
    ("auxi", "frequency", "origin"),
    [
        (struct.pack("<H30x4I", 2020, 7_050_000, 0, 0, 0), 7.05e6, "WAV auxi chunk"),
        ('<?xml version="1.0"?><Definition RadioCenterFreq="7000000"/>'.encode("utf-16-le"), 7e6, "WAV auxi chunk"),
        (bytes(164), 7.1e6, "file name"),
        ('<?xml version="1.0"?><Recording/>'.encode("utf-16-le"), 7.1e6, "file name"),
    ],
)
def test_auxi(auxi, frequency, origin, tmp_path):
    path = write(tmp_path / "HDSDR_20200102_030405Z_7100kHz_RF.wav", riff(fmt(), chunk(b"auxi", auxi), DATA))
    recording = rffm.open_recording(path)
    assert (recording.center_frequency, recording.origins.center_frequency) == (frequency, origin)


def test_kiwi_chunks_are_joined(tmp_path):
    data = riff(fmt(), *(chunk(b"kiwi", bytes(10)) + chunk(b"data", INT16[at : at + 32]) for at in range(0, 256, 32)))
    assert_holds(rffm.open_recording(write(tmp_path / "a.wav", data)))
    with pytest.warns(RecordingWarning, match="never closed"):
        assert_holds(rffm.open_recording(write(tmp_path / "b.wav", data[:-5])), SAMPLES[:-2])


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF])
def test_never_closed(size, tmp_path):
    path = write(tmp_path / "a.wav", riff(fmt(), chunk(b"data", INT16 + b"\1\1", size)))
    with pytest.warns(RecordingWarning, match=r"a\.wav: it was never closed"):
        assert_holds(rffm.open_recording(path))


def write_large(path, header, size):
    with path.open("wb") as file:
        file.write(header)
        file.seek(len(header) + size - len(INT16))
        file.write(INT16 + chunk(b"LIST", b"INFO"))
    return path


def test_over_4_gib(tmp_path):
    size = 2**32 + 4000
    sizes = chunk(b"ds64", struct.pack("<3QI", 0, size, size // 4, 0))
    header = riff(sizes, fmt(), chunk(b"data", b"", 0xFFFFFFFF), magic=b"RF64")
    rf64 = rffm.open_recording(write_large(tmp_path / "a.wav", header, size))
    with pytest.warns(RecordingWarning, match="wrapped"):
        wrapped = rffm.open_recording(write_large(tmp_path / "b.wav", riff(fmt(), chunk(b"data", b"", 4000)), size))
    for recording in rf64, wrapped:
        np.testing.assert_array_equal(recording.read(size // 4 - 64), SAMPLES)


def test_bytes_after_the_last_chunk_are_reported(tmp_path):
    with pytest.warns(RecordingWarning, match="last 40 bytes"):
        assert_holds(rffm.open_recording(write(tmp_path / "a.wav", riff(fmt(), DATA) + bytes(40))))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (INT16, "no little-endian WAV header"),
        (riff(fmt(channels=1), DATA), "real-valued"),
        (riff(fmt(channels=4), DATA), "4 channels"),
        (riff(fmt(8, tag=7), DATA), "no plain PCM"),
        (riff(DATA), "chunk is missing"),
        (riff(fmt(), DATA)[:-8], "cut short"),
        (riff(fmt(), chunk(b"data", b""), chunk(b"LIST", b"INFO")), "no samples"),
        (riff(fmt(), chunk(b"data", np.arange(64, dtype="<i2").repeat(2).tobytes())), "audio"),
        (riff(fmt(), *[DATA] * 9), "limit of 9 chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNKS", 9)
    refused(write(tmp_path / "a.wav", data), message)
