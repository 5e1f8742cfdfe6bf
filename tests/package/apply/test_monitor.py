"""From captures as they were recorded to named transmissions."""

import io
import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import sigmf
import torch
from scipy.signal import resample_poly
from typer.testing import CliRunner

import rffm
from rffm.apply import Monitor, assess, finetune, load_classifier, predict, write_predictions
from rffm.apply.assessment import as_json, as_text
from rffm.apply.calibration import Views, calibrate
from rffm.cli import app
from rffm.data.channels import Tuner
from rffm.data.generated import write_bursts
from rffm.data.labelled import Clips
from rffm.data.transmissions import Survey
from rffm.recordings import RecordingWarning, write_sigmf
from rffm.signals.devices import as_cu8, capture
from tests.package.apply.signals import QUICK, write

KNOWN, RATE = ["doorbell", "tyre"], 1.024e6


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bursts")
    write_bursts(folder / "train", KNOWN, 5, 0)
    faster, _ = capture(["tyre"], 1e6, np.random.default_rng(0))
    write(folder / "train" / "tyre" / "g_433.92M_1000k.cf32", faster)
    finetune(run, folder / "train", folder / "model", [*QUICK, "data.window=256", "data.validation_share=0.2"], True)
    return folder / "model"


@pytest.fixture(scope="module")
def scene():
    """Two bands are busy at once, and the classifier has never seen a meter."""
    samples, sent = capture([*KNOWN, "meter", *KNOWN], RATE, np.random.default_rng(3), (-300e3, 200e3))
    return samples, sorted(sent, key=lambda x: x.start)


def test_each_transmission_gets_a_box_that_fits_and_a_name_or_unknown(model, scene, tmp_path):
    (samples, sent), classifier = scene, load_classifier(model)
    assert (classifier.card.sample_rates, classifier.card.inputs) == ((250e3,), "transmissions")
    write_predictions(classifier, write(tmp_path / "a_433.92M_1024k.cf32", samples), out := tmp_path / "out")
    (meta,), table = out.glob("*.sigmf-meta"), pd.read_csv(out / "transmissions.csv")
    (written := sigmf.fromfile(meta)).validate()
    assert table["label"].tolist() == [x.name if x.name in KNOWN else "unknown" for x in sent]
    for box, row, (_, start, end, hertz) in zip(written.get_annotations(), table.itertuples(), sent, strict=True):
        assert (box["core:sample_start"], box["core:sample_count"], box["core:label"]) == (
            row.offset,
            row.samples,
            row.label,
        )
        assert (row.seconds, row.duration) == pytest.approx((start / RATE, (end - start) / RATE), abs=1e-3)
        assert box["core:freq_lower_edge"] < 433.92e6 + hertz < box["core:freq_upper_edge"]
        assert row.frequency == pytest.approx(433.92e6 + hertz, abs=5e3) and row.bandwidth < 100e3
    windows = pd.read_csv(out / "windows.csv")
    heard = np.any([windows["offset"].between(x.start - 2500, x.end + 1000) for x in sent], 0)
    assert set(windows["label"][~heard]) == {"silence"} and (windows["label"][heard] != "silence").mean() > 0.9
    assert windows["offset"].iloc[-1] == len(samples) - 1049
    assert meta.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_stream_gives_the_same_events_however_it_is_cut_and_soon_after_their_ends(model, scene):
    samples, classifier = np.tile(scene[0], 3), load_classifier(model)  # longer than the ring buffer
    whole, cut, events = Monitor(classifier, RATE), Monitor(classifier, RATE), []
    for chunk in np.split(samples, np.sort(np.random.default_rng(0).integers(len(samples), size=300))):
        events += (ended := cut.push(chunk))
        assert all(cut.count - event.end < 0.42 * RATE for event in ended)
    assert events + cut.finish() == whole.push(samples) + whole.finish()
    assert [x.label for x in events[10:]] == [x.label for x in events[: len(events) - 10]]
    with pytest.raises(rffm.RffmError, match="sample 1 of the stream"):
        Monitor(classifier, RATE).push(np.array([1j, np.nan]))


def test_a_pipe_gives_json_lines_and_says_when_it_falls_behind(model, scene, monkeypatch):
    command, data = ["predict", str(model), "-", "--datatype", "cu8"], as_cu8(scene[0]).tobytes()
    result = CliRunner().invoke(app, [*command, "--sample-rate", "1.024e6", "--reject", "0"], data + b"\x80")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert sorted(x["offset"] for x in lines) == pytest.approx([x.start for x in scene[1]], abs=1000)
    assert {x["label"] for x in lines} == set(KNOWN)
    assert "--sample-rate" in str(CliRunner().invoke(app, command, data).exception)
    monkeypatch.setattr("rffm.apply.monitor.monotonic", itertools.count(0, 2).__next__)
    with pytest.warns(RecordingWarning, match="falling behind"):
        list(Monitor(load_classifier(model), RATE).follow(io.BytesIO(data), "cu8"))


def test_a_rate_that_cannot_serve_is_named_with_its_cause(model):
    classifier, (samples, _) = load_classifier(model), capture(["doorbell"], 250e3, np.random.default_rng(1))
    for rate, cause in (8e3, "too few to hold any class"), (1e12, "a window would span"), (-1, "positive"):
        with pytest.raises(rffm.RffmError, match=cause):
            Monitor(classifier, rate)
    with pytest.warns(RecordingWarning, match="too few to hold tyre"):
        Monitor(classifier, 50e3)
    assert set(predict(classifier, resample_poly(samples, 3, 5), sample_rate=150e3)["label"]) == {"doorbell", "silence"}


def test_evaluate_counts_unknown_devices_noise_and_captures_without_their_bursts(model, tmp_path):
    write_bursts(folder := tmp_path / "test", [*KNOWN, "meter"], 2, 1)
    for number, name in enumerate(["noise", "tyre"]):
        write(folder / name / "quiet_250k.cf32", capture([], 250e3, np.random.default_rng(number))[0])
    result = assess(load_classifier(model), folder)
    assert result.figures == {
        "known named rightly": (8, 9),
        "known called unknown": (0, 9),
        "known not detected": (1, 9),
        "unknown called unknown": (4, 4),
        "false alarms": (0, 5),
    }
    assert (
        "false alarms: 0 of 5" in as_text(result, ["Label"]) and 0.5 < json.loads(as_json(result, []))["silence"] < 0.9
    )
    assert assess(load_classifier(model, reject=0), folder).figures["false alarms"] == (4, 5)
    for name in [*KNOWN, "meter"]:
        shutil.rmtree(folder / name)
    assert json.loads(as_json(assess(load_classifier(model), folder), []))["false_alarms"] == 0


@pytest.mark.parametrize("count", [4096, 100_000])
def test_an_annotations_frequency_edges_select_its_channel(count, tmp_path):
    time, generator = np.arange(count), np.random.default_rng(0)
    keyed = time % 256 < 128
    x = np.exp(-0.6j * np.pi * time) + keyed * np.exp(0.4j * np.pi * time) + generator.normal(0, 0.01, count)
    with write_sigmf(tmp_path / "a.sigmf-meta", [x], sample_rate=250e3) as annotations:
        annotations.add(0, count, "steady", band=(-85e3, -65e3))
        annotations.add(0, count, "keyed", band=(40e3, 60e3))
    survey = Survey(Clips.of(tmp_path, None, None, None))
    data, _ = survey.windows(Tuner(512, (250e3,), filtered=True), [])
    envelopes = data.signals(slice(None))[:, 0, :, 64:].norm(dim=1)
    assert survey.is_bursty() and set(data.df["Label"]) == {"steady", "keyed"}
    assert envelopes.std(1).numpy() == pytest.approx(0.48 * (data.df["Label"] == "keyed").to_numpy(), abs=0.06)


def test_calibration_gives_honest_confidences_and_rejects_the_fraction_that_was_asked_for():
    generator = torch.Generator().manual_seed(0)

    def views(count):
        labels = torch.arange(count) % 2
        x = torch.randn(count, 32, generator=generator) + torch.eye(32)[labels] * 2
        return Views(8 * x[:, :2], x, torch.arange(count), labels)  # four times too sure

    held_out, new = views(2000), views(4000)
    held_out.embeddings[:40] += 100  # strays
    calibration = calibrate(views(2000), held_out, 2000, seen=False)
    distances = calibration.distances(new.embeddings, new.logits.argmax(1), torch.ones(4000))
    assert float(calibration.temperature) == pytest.approx(4, rel=0.1)
    assert float((distances > calibration.threshold(0.2)).float().mean()) == pytest.approx(0.2, abs=0.03)
