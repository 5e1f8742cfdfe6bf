import gzip
import os
import pickle
import struct
import zlib

import numpy as np
import pytest

import rffm
from rffm.recordings.finding import survey
from tests.package.recordings.writers import INT16, PAIRS, SAMPLES, assert_holds, gnuradio_header, refused, tar, write


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.CU8", np.array([192, 96], "u1")),
        ("a.complex16u", np.array([192, 96], "u1")),  # URH counts the bits of a pair
        ("a.complex16s", np.array([64, -32], "i1")),
        ("a.complex32s", np.array([16384, -8192], "<i2")),
        ("a.complex32u", np.array([49152, 24576], "<u2")),
        ("a.cs8", np.array([64, -32], "i1")),
        ("a.c32", np.array([2**30, -(2**29)], "<i4")),
        ("a.ci16", np.array([16384, -8192], "<i2")),
        ("a.cu32", np.array([3 * 2**30, 3 * 2**29], "<u4")),
        ("a.cfile", np.array([0.5, -0.25], "<f4")),
        ("a.cf64", np.array([0.5, -0.25], "<f8")),
    ],
)
def test_the_extension_gives_the_type(name, stored, tmp_path):
    recording = rffm.open_recording(write(tmp_path / name, stored.tobytes()))
    assert recording.read(0, 1).tolist() == [0.5 - 0.25j]
    assert (len(recording), recording.sample_rate, recording.center_frequency) == (1, None, None)
    assert (recording.origins, recording.annotations, recording.examples) == (("extension", None, None), (), None)


@pytest.mark.parametrize(
    ("stem", "rate", "frequency"),
    [
        ("g001_433.92M_250k", 250e3, 433.92e6),
        ("g017_868M_1000K", 1e6, 868e6),
        ("g002_27M", None, 27e6),
        ("door-1.09GHz-2.4Msps", 2.4e6, 1.09e9),
        ("key_315MHz", None, 315e6),
        ("gqrx_20240102_030405_145800000_96000_fc", 96e3, 145.8e6),
        ("SDRSharp_20200102_030405Z_7100kHz_IQ", None, 7.1e6),
        ("SDRSharp_20200102_030405Z_145800000Hz_IQ", None, 145.8e6),
        ("HDSDR_20200102_030405Z_7100kHz_RF", None, 7.1e6),
        ("baseband_98000000Hz_03-04-05_02-01-2020", None, 98e6),
        ("20200102T030405Z_60000_home_iq", None, 60e3),
        ("HackRF-20200102_030405-433_92MHz-2MSps-2MHz", 2e6, 433.92e6),
        ("2025-03-04_10-20-30_1024000SPS_137900000Hz", 1.024e6, 137.9e6),
        ("2025-03-04_10-20-30-123_2400000SPS_648000Hz", 2.4e6, 648e3),
        ("02-Mar-2024 123456.789 7.100MHz_001", None, 7.1e6),
        ("SDRuno_20200907_184033Z_648kHz (2)", None, 648e3),
        ("SDRconnect_IQ_20230101_123456_7100000HZ", None, 7.1e6),
        ("14-23-05_145825000Hz", None, 145.825e6),
        ("sigdigger_20210101_120000Z_2400000_7100000_float32_iq", 2.4e6, 7.1e6),
        ("name-f4.339200e+08-s2.000000e+06-t20200101120000", 2e6, 433.92e6),
        ("lora_868.1MHz_bw_125k_fs_1M", 1e6, 868.1e6),
        ("ble_fc2p44GHz_fs4MHz", 4e6, 2.44e9),
        ("fsk_433.92M_50k_baud", None, 433.92e6),
        ("tone_offset_100kHz_1Msps", 1e6, None),
        ("fsk_50k_baud_433M", None, 433e6),
        ("lora_868M_125k_bw_1Msps", 1e6, 868e6),
        ("fsk_250k_dev_50k", None, None),
        ("key_433.92M_-100k", None, 433.92e6),
        ("iq_samples_433.92M_250k", 250e3, 433.92e6),
        ("g001_433.92M_250k_tone", 250e3, 433.92e6),
        ("dev_433.92M_cutoff_50k", None, 433.92e6),
        ("uwb_bw_500MHz", None, None),
        ("wifi_n_2437MHz_20Msps", 20e6, 2437e6),
        ("kiwi.local_2020-01-02T03_04_05Z_7100.50_iq", None, 7100.5e3),
        ("dvbt_8k_474MHz", None, 474e6),
        ("noise_100k_samples", None, None),
        ("qpsk_8sps_symbol_rate_250k", None, None),
        ("drone_500m_2Msps", 2e6, None),
        ("lte_10MHz_15.36Msps", 15.36e6, None),
        ("wifi_20240102_030405_20MHz", None, None),
        ("f2404_fs16.896_s20240102", None, None),
        ("gfile001", None, None),
        ("wifi_20MHz", None, None),  # as likely a rate
        ("a_433.92M_2M", None, None),
        ("a_433_92M_250k", 250e3, None),
        ("a_433,92M_250k", 250e3, None),
        ("a_sr21M_6.5mbps_0k", 21e6, None),
    ],
)
def test_names(stem, rate, frequency, tmp_path):
    recording = rffm.open_recording(write(tmp_path / f"{stem}.cs16", INT16))
    assert (recording.sample_rate, recording.center_frequency) == (rate, frequency)
    assert recording.origins[1:] == (rate and "file name", frequency and "file name")


def test_arguments_win_over_the_name(tmp_path):
    recording = rffm.open_recording(write(tmp_path / "g001_433.92M_250k.cu8", INT16), "ci16_le", 1e6, 0, 3e3)
    assert (recording.sample_rate, recording.center_frequency, recording.bandwidth) == (1e6, 0, 3e3)
    assert recording.origins == ("given",) * 3
    assert_holds(recording)
    refused(recording.path, "positive number", sample_rate=-1)
    refused(recording.path, "number of Hz", center_frequency=np.nan)


def test_raw_is_float_only_under_a_gqrx_name(tmp_path):
    assert_holds(rffm.open_recording(write(tmp_path / "gqrx_20240102_030405_1000_48000_fc.raw", SAMPLES.tobytes())))
    refused(write(tmp_path / "a.raw", PAIRS.astype("i1").tobytes()), "does not say how the samples are stored")
    refused(tmp_path / "a.raw", "absurd", datatype="cf32_le")
    assert_holds(rffm.open_recording(tmp_path / "a.raw", "ci8"))


def test_satdump_calls_complex_samples_s16(tmp_path):
    for start in "2025-03-04_10-20-30", "2023-08-05_18-02-45-1691258565.534000", "noaa":
        assert_holds(rffm.open_recording(write(tmp_path / f"{start}_1024000SPS_137900000Hz.s16", INT16)))
    assert_holds(rffm.open_recording(write(tmp_path / "a.s16", INT16), "sc16"))


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.parametrize("closed", [False, True])
def test_gnu_radio_headers_are_no_samples(detached, closed, tmp_path):
    headers = [gnuradio_header(0), gnuradio_header(96, frequency=9e8), gnuradio_header(160 * closed, frequency=1e9)]
    parts = [b"", INT16[:96], INT16[96:]]
    if detached:
        write(tmp_path / "a.out.hdr", b"".join(headers))
    write(tmp_path / "a.out", INT16 if detached else b"".join(map(bytes.__add__, headers, parts)))
    (recording,), problems, notes, _ = survey(tmp_path, "cu8", force=False)
    assert_holds(recording)
    assert (recording.sample_rate, recording.captures, problems, notes) == (1e6, ((0, 24, 9e8), (24, 40, 1e9)), [], [])
    assert ("never closed" in "".join(recording.warnings)) != closed


def test_other_recorders_headers_and_notes(tmp_path):
    header = struct.pack("<IQQII", 48000, 7_100_000, 0, 16, 0)
    write(tmp_path / "a.bin", header + struct.pack("<I", zlib.crc32(header)) + INT16)
    write(tmp_path / "b.cu8", b"RTL0" + struct.pack(">II", 5, 29) + (PAIRS + 128).astype("u1").tobytes())
    write(tmp_path / "c.C16", INT16).with_suffix(".TXT").write_bytes(
        b"sample_rate=500000\r\ncenter_frequency=433920000"
    )
    found = survey(tmp_path).check()
    assert [(x.sample_rate, x.center_frequency) for x in found] == [(48e3, 7.1e6), (None, None), (5e5, 433.92e6)]
    for recording in found:
        assert_holds(recording)


def test_coco(tmp_path):
    assert_holds(rffm.open_recording(write(tmp_path / "a.coco", tar({"tmp/x": SAMPLES.tobytes()}, "bz2"))))
    refused(write(tmp_path / "b.coco", tar({"x": bytes(8), "y": bytes(8)}, "bz2")), "2 files")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.cs16", bytes(6), "cut short"),
        ("a.cu8", b"", "no samples"),
        ("a.f32", bytes(8), "real-valued"),
        ("a.cu8", b"\xef\xbb\xbf\n<!DOCTYPE html>", "web page"),
        ("a.cu8", b"404: Not Found", "web page"),
        ("a.wav", b"<html>", "web page"),
        ("a.cfile", b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("a.cu8", b"/annex/objects/SHA256", "git-annex"),
        ("a.data", b"0.125,-0.375\n0.5,0.9\n" * 8, "it is text"),
        ("a.cu8", gzip.compress(bytes(8), mtime=0), "compressed"),
        ("a.cs16", b"ZIQ_\1\x10" + bytes(18), "ZIQ"),
        ("a.cs16", b'{"fs": 1000000, "fc": 1e8}\n ' + INT16, "a text header"),
        ("a.cs16", b"sample_rate=2e6\n" + INT16, "a text header"),
        ("a.cs16", b"".join(bytes([0x10, count, 0, 65]) + INT16 for count in range(3)), "VITA 49"),
        ("a.sdriq", bytes(64), "SDRangel header is damaged"),
        ("a.cs16", gnuradio_header(999) + INT16, "cut short"),
        ("a.cs16", gnuradio_header(256, is_complex=False, item_bytes=2) + INT16, "calls it real-valued"),
        ("a.cs16", gnuradio_header(256) + INT16 + gnuradio_header(256, 2e6) + INT16, "different sample rates"),
        ("labels.xlsx", b"PK\3\4", "CSV UTF-8"),
        ("a.cs12", bytes(6), "packed"),
        ("a.cf32", np.array([0, 0, 1, np.nan], "<f4").tobytes(), "sample 1 is NaN"),
        ("a.cf64", np.array([0, 0, 1e300, 1e300], "<f8").tobytes(), "sample 1 is NaN or infinite"),
        ("a.cf32", PAIRS.astype("<i2").tobytes(), "absurd"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_files_are_named(name, data, message, tmp_path):
    refused(write(tmp_path / name, data), message)


@pytest.mark.parametrize("dtype", ["<c8", "<c16"])
@pytest.mark.parametrize("gain", [0, 1e-20, 1e-3, 1, 3e4, 1e20])
def test_ordinary_floats_are_not_taken_for_another_type(gain, dtype, tmp_path):
    noise = np.random.default_rng(0).normal(size=4000).view(complex)
    for number, samples in enumerate([noise, noise.astype("c8"), SAMPLES, np.ones(99), np.exp(0.1j * np.arange(999))]):
        path = write(tmp_path / f"{number}.cf{4 * int(dtype[2:])}", (gain * samples).astype(dtype).tobytes())
        assert len(rffm.open_recording(path).read()) == len(samples)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.cu8")
    refused(tmp_path / "a.cu8", "pipe")


def test_stored_is_a_view_within_bounds(tmp_path):
    recording = rffm.open_recording(write(tmp_path / "a.cs16", INT16))
    assert np.shares_memory(recording.stored(0, 8), recording.stored(4, 8))
    assert recording.stored(1, 2).tolist() == (PAIRS[1:3] * 256).tolist()
    assert_holds(pickle.loads(pickle.dumps(recording)))
    for method in recording.read, recording.stored:
        for start, count in (-1, 2), (63, 2), (2, -1):
            with pytest.raises(rffm.RecordingError, match="not among its 64"):
                method(start, count)
        with pytest.raises(rffm.RecordingError, match="must be integers"):
            method(0, 1.5)


def test_a_file_that_shrinks_is_reported(tmp_path):
    recording = rffm.open_recording(write(tmp_path / "a.cs16", INT16))
    write(recording.path, bytes(4))
    with pytest.raises(rffm.RecordingError, match="has changed"):
        recording.read()


def test_a_sparse_100_gb_file(tmp_path):
    with (tmp_path / "a.cf32").open("wb") as file:
        file.seek(8 * (2**31 - 1))
        file.write(SAMPLES.tobytes())
        file.truncate(10**11)
    recording = rffm.open_recording(tmp_path / "a.cf32")
    assert len(recording) == 10**11 // 8
    np.testing.assert_array_equal(recording.read(np.int32(2**31 - 1), np.int32(64)), SAMPLES)
