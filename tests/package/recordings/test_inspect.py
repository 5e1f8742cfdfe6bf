import json
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import rffm
from rffm.cli.inspect import inspect
from rffm.recordings.levels import measure
from rffm.report import spectrogram
from tests.package.recordings.writers import INT16, python2_pickle, radioml2016, write, write_sigmf
from tests.support import python

NOISE = np.random.default_rng(0).normal(size=20_000)


def run(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, [*map(str, arguments)])


def test_values_come_with_their_origins(tmp_path):
    path = write(tmp_path / "g001_433.92M_250k.cs16", INT16)
    text = run(tmp_path).output
    for part in "64 samples", "ci16_le (extension)", "250 kS/s (file name)", "433.92 MHz (file name)":
        assert part in text
    assert "1 MS/s (given)" in run(path, "--sample-rate", "1e6").output
    assert "replaces what these state: g001_433.92M_250k.cs16 (ci16_le)" in run(tmp_path, "--datatype", "cu8").output
    row = json.loads(run(path, "--datatype", "cu8", "--force", "--json").output)
    assert (row["samples"], row["origins"]["datatype"], row["center_frequency"]) == (128, "given", 433.92e6)


def test_radioml_snr_is_called_nominal(tmp_path):
    assert "-20 to 18 dB, nominal" in run(write(tmp_path / "a.pkl", python2_pickle(radioml2016()))).output


def test_bad_files_do_not_hide_good_ones(tmp_path):
    for name, data in ("a.bin", INT16), ("b.cs16", INT16), ("c.cf32", np.array([0, np.nan], "<f4").tobytes()):
        write(tmp_path / name, data)
    result = run(tmp_path)
    assert "b.cs16" in result.output
    assert isinstance(result.exception, rffm.RffmError)
    assert all(part in str(result.exception) for part in ("2 paths", "a.bin", "c.cf32"))


@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("a.cs8", (20 * NOISE).round().astype("i1"), []),
        ("a.cs8", (0.6 * NOISE).round().astype("i1"), []),
        ("a.cu8", (90 * NOISE + 128).clip(0, 255).astype("u1"), ["clipping"]),
        ("a.cs16", (1500 * NOISE).clip(-2048, 2047).astype("<i2"), ["clipping"]),
        ("a.cf32", NOISE.clip(-1, 1).astype("<f4"), ["clipping"]),
        ("a.cf32", (NOISE + 1).astype("<f4"), ["DC"]),
        ("a.cf32", np.sign(NOISE).astype("<f4"), []),
        ("a.cf32", np.exp(0.01j * np.arange(20_000)).astype("<c8"), []),
        ("a.cs8", np.zeros(3_000_000, "i1"), ["silent"]),
    ],
)
def test_flags(name, values, flags, tmp_path):
    assert list(measure(rffm.open_recording(write(tmp_path / name, values.tobytes()))).flags) == flags


def test_a_tone_shows_at_its_time_and_frequency():
    samples = np.exp(0.5j * np.pi * np.arange(100_000)) * (np.arange(100_000) > 50_000)
    decibels = spectrogram(lambda start, count: samples[start : start + count], len(samples))
    assert (decibels[:, -1].argmax(), decibels[:, -1].max()) == (192, pytest.approx(0, abs=1e-6))
    assert decibels[:, 0].max() < -200


def test_a_picture_for_each_recording(tmp_path, monkeypatch):
    captures = [{"sample_start": 0, "frequency": 1e9}, {"sample_start": 50, "frequency": 2e9}]
    (tmp_path / "deep").mkdir()
    write_sigmf(tmp_path / "$a_$", INT16, captures, sample_rate=1e6)
    write_sigmf(tmp_path / "deep" / "$a_$", bytes(2))
    draw = rffm.report.draw_spectrogram  # drawing is slow, so only the recording with a retune is drawn
    monkeypatch.setattr(rffm.report, "draw_spectrogram", lambda *x: draw(*x) if x[-1] else x[2].write_bytes(b" PNG"))
    assert run(tmp_path, "--spectrograms", tmp_path / "out").exit_code == 0
    pictures = {path.name: path.read_bytes()[1:4] for path in (tmp_path / "out").iterdir()}
    assert pictures == {f"{folder}_a__.sigmf-data.png": b"PNG" for folder in ("deep", tmp_path.name)}


def test_a_lone_nan_is_found(tmp_path):
    samples = np.zeros(3_000_000, "<c8")
    samples[5000] = np.nan
    assert "sample 5,000 is NaN" in str(run(write(tmp_path / "a.cf32", samples.tobytes())).exception)


def test_models_and_a_large_file_need_no_heavy_import_and_little_address_space(tmp_path):
    fixtures = Path(__file__).parents[2] / "fixtures"
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    (tmp_path / "run" / "checkpoints" / "step-00000002.safetensors").symlink_to(fixtures / "format-1.safetensors")
    with (tmp_path / "a.cs16").open("wb") as file:
        file.truncate(10**11)
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30));"
        "from rffm.cli.inspect import inspect; inspect(sys.argv[1:]); print(*sys.modules)"
    )
    text = python("-c", code, tmp_path / "a.cs16", tmp_path / "run", fixtures / "classifier-1.safetensors").stdout
    for part in "25,000,000,000 samples", "=hiss, pulses, tone", "64 samples", "250 kS/s", "next_patch_prediction":
        assert part in text
    assert not {"torch", "h5py", "scipy", "matplotlib"} & set(text.split())
    assert "no model or checkpoint" in str(run(write(tmp_path / "a.safetensors", INT16)).exception)
