import json

import numpy as np
import pytest

import rffm
from rffm.recordings import find_recordings
from tests.package.recordings.writers import refused
from tests.support import SHARED, needs_recordings

pytestmark = [needs_recordings, pytest.mark.filterwarnings("error")]
MANIFEST = json.loads((SHARED / "manifest.json").read_text()) if SHARED.is_dir() else {}
SIGMF_NAMES = {"complex64": "cf32_le", "complex128": "cf64_le", "CF": "cf32_le"}


@pytest.mark.parametrize("entry", MANIFEST.get("formats", []) + MANIFEST.get("rewrapped", []), ids=lambda e: e["path"])
def test_each_gives_its_answer_or_its_refusal(entry):
    path, datatype = SHARED / entry["path"], None
    if entry["num_samples"] is None:
        refused(path, "real-valued" if entry["datatype"].startswith("r") else "data file.*is missing")
        return
    if path.suffix in (".bin", ".dat", ".iq"):
        refused(path, "Give the datatype")
        datatype = entry["datatype"]
    recording = rffm.open_recording(path, datatype)
    samples = recording.read().astype(np.complex128)
    assert len(samples) == entry["num_samples"]
    assert recording.datatype.name == SIGMF_NAMES.get(entry["datatype"], entry["datatype"])
    np.testing.assert_allclose(samples[:4], [complex(*pair) for pair in entry["first_samples"]], rtol=1e-6)
    assert np.mean(np.abs(samples) ** 2) == pytest.approx(entry["mean_power"], rel=1e-5)
    assert (recording.sample_rate, recording.center_frequency) == (entry["sample_rate"], entry["center_frequency"])
    assert len(recording.captures) == entry.get("num_captures", len(entry.get("captures", [0])))
    assert len(recording.annotations) == entry.get("num_annotations", 0)


def test_the_devices():
    for name, entry in MANIFEST["devices"].items():
        found = [(r.datatype.name, r.sample_rate) for r in find_recordings([SHARED / "devices" / name])]
        assert found == [(entry["datatype"], None)] * entry["num_files"]
