import itertools
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import sigmf
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import rffm
from rffm.apply import (
    embed,
    embedding,
    find_transmissions,
    load_classifier,
    load_embedder,
    predict,
    write_embeddings,
    write_predictions,
)
from rffm.cli import app
from rffm.recordings import RecordingWarning, find_recordings
from tests.package.apply.signals import WINDOW, signal, write, write_classes


@pytest.fixture
def capture(tmp_path):
    """Five windows of tone, three of hiss, and two and a half of pulses."""
    generator = np.random.default_rng(2)
    parts = [signal(name, int(n * WINDOW), generator) for name, n in [("tone", 5), ("=hiss", 3), ("pulses", 2.5)]]
    return write(tmp_path / "in" / "g1_433M_250k.cf32", np.concatenate(parts))


def test_predictions_cover_a_recording(stored, capture):
    table = predict(load_classifier(stored, reject=0), capture)
    assert table["label"].tolist() == ["tone"] * 5 + ["=hiss"] * 3 + ["pulses"] * 3
    assert table["offset"].tolist() == [*range(0, 10 * WINDOW, WINDOW), 9.5 * WINDOW]
    assert table["seconds"][1] == WINDOW / 250e3
    assert table["confidence"].between(0.5, 1).all()
    assert len(predict(load_classifier(stored, reject=0), rffm.open_recording(capture), hop=WINDOW // 2)) == 20


@pytest.mark.parametrize("form", ["bare", "npy"])
def test_annotations_are_sigmf_and_leave_the_recording_alone(form, stored, capture, tmp_path):
    samples = np.fromfile(capture, np.complex64)
    if form == "npy":
        np.save(capture := tmp_path / "a.npy", samples)
    before = capture.read_bytes()
    write_predictions(load_classifier(stored, reject=0), capture, tmp_path / "out", sample_rate=250e3)
    (meta,) = (tmp_path / "out").glob("*.sigmf-meta")
    written = sigmf.fromfile(meta)
    written.validate()
    keys = "core:sample_start", "core:sample_count", "core:label"
    found = [tuple(note[key] for key in keys) for note in written.get_annotations()]
    assert found == [(0, 320, "tone"), (320, 192, "=hiss"), (512, 160, "pulses")]
    assert np.array_equal(written.read_samples(), samples)
    assert meta.with_suffix(".sigmf-data").is_symlink() == (form == "bare")
    assert capture.read_bytes() == before
    assert pd.read_csv(tmp_path / "out" / "windows.csv")["label"][5] == "'=hiss"


def test_predictions_among_the_captures_do_not_pass_for_labels(stored, capture):
    write_predictions(load_classifier(stored, reject=0), capture, out := capture.parent / "out")
    for paths, annotations in [
        (out.parent, 0),
        (out.parent / "*", 0),
        (out.parent / "**", 0),
        (out, 3),
        (out / "*", 3),
    ]:
        assert [len(recording.annotations) for recording in find_recordings(paths)] == [annotations]


def test_what_cannot_be_predicted_is_named_and_leaves_nothing(stored, capture, tmp_path):
    classifier, samples = load_classifier(stored, reject=0), np.fromfile(capture, np.complex64)
    short = write(tmp_path / "short.cf32", samples[: WINDOW - 1])
    for path, message in [
        (short, "shorter than the model's window of 64"),
        (write(tmp_path / "g_433M_10k.cf32", samples), "too few to hold any class"),
        (
            write(tmp_path / "bad_433M_250k.cf32", np.append(np.tile(samples, 200), np.complex64("nan"))),
            "is NaN or infinite",
        ),
    ]:
        with pytest.raises(rffm.RffmError, match=message):
            write_predictions(classifier, path, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.warns(RecordingWarning, match="left out: .*short.cf32"):
        assert len(predict(classifier, [short, capture])) == 11
    with pytest.raises(rffm.RffmError, match="nothing is overwritten"):
        write_predictions(classifier, capture, capture.parent)


def test_an_embedding_pools_the_pretrained_states(run, capture, tmp_path):
    vectors, table = embed(load_embedder(run), capture)
    model, samples = rffm.load_pretrained(run), rffm.open_recording(capture).read(table["offset"][3], WINDOW)
    states = model(model.prepare(samples[None])).hidden_states[0, 3:].detach().cpu()
    expected = torch.cat([states.mean(0), states.std(0, correction=0)])
    assert_close(torch.from_numpy(vectors[3]), expected, rtol=1e-3, atol=1e-4)
    assert write_embeddings(load_embedder(run), capture, tmp_path / "out") == 11
    assert np.array_equal(np.load(tmp_path / "out" / "vectors.npy"), vectors)
    assert pd.read_csv(tmp_path / "out" / "windows.csv").equals(table)
    assert (tmp_path / "out" / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_prints_and_draws(stored, tmp_path_factory, tmp_path):
    labelled = write_classes(tmp_path_factory.mktemp("new"), np.random.default_rng(1))
    arguments = ["evaluate", str(stored), str(labelled), "--by", "File"]
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)
    assert report["accuracy"] == np.trace(report["confusion"]) / 120 > 0.95
    assert [len(rows) for rows in report["by"].values()] == [3, 30]
    text = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path)], catch_exceptions=False).stdout
    assert f"{report['accuracy']:.1%} over all 120 windows" in text.splitlines()[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["accuracy.png", "confusion.png"]


def test_a_change_of_label_lies_in_the_middle_of_the_overlap(stored, tmp_path):
    generator = np.random.default_rng(0)
    parts = [signal(name, 4 * WINDOW, generator, carrier=0.1) for name in ("tone", "pulses")]
    path = write(tmp_path / "a_250k.cf32", np.concatenate([part / np.abs(part).max() for part in parts]))
    classifier = load_classifier(stored, reject=0)
    (summary,) = write_predictions(classifier, path, tmp_path / "out", hop=4, any_rate=True, sigmf=False)
    table = pd.read_csv(tmp_path / "out" / "windows.csv")
    changes = table["offset"][table["label"] != table["label"].shift()].tolist()[1:]
    edges = [0, *(offset + (WINDOW - 4) // 2 for offset in changes), 8 * WINDOW]
    assert changes
    assert [(segment.start, segment.end) for segment in summary.first] == list(itertools.pairwise(edges))


def test_no_window_or_annotation_crosses_a_retune(stored, tmp_path):
    write(tmp_path / "a.sigmf-data", signal("tone", 300, np.random.default_rng(0)))
    captures = [{"core:sample_start": x, "core:frequency": 1e6 * x} for x in (0, 100, 110)]
    described = {"core:datatype": "cf32_le", "core:sample_rate": 250e3, "core:version": "1.2.0"}
    (tmp_path / "a.sigmf-meta").write_text(json.dumps({"global": described, "captures": captures, "annotations": []}))
    with pytest.warns(RecordingWarning, match="left out"):
        write_predictions(load_classifier(stored, reject=0), tmp_path / "a.sigmf-meta", tmp_path / "out")
    assert pd.read_csv(tmp_path / "out" / "windows.csv")["offset"].tolist() == [0, 36, 110, 174, 236]
    notes = sigmf.fromfile(tmp_path / "out" / "a.sigmf-meta").get_annotations()
    keys = "core:sample_start", "core:sample_count", "core:freq_lower_edge"
    assert [[note[key] for key in keys] for note in notes] == [[0, 100, -112.5e3], [110, 190, 110e6 - 112.5e3]]


def test_files_of_one_name_stay_apart_and_are_copied_where_there_are_no_links(stored, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "symlink_to", Mock(side_effect=PermissionError))
    paths = [labelled / name / "g0_433M_250k.cf32" for name in ("pulses", "tone")]
    write_predictions(load_classifier(stored, reject=0), paths, tmp_path)
    for path in paths:
        assert (tmp_path / f"{path.parent.name}_{path.stem}.sigmf-data").read_bytes() == path.read_bytes()


def test_predict_warns_in_plain_lines_and_numbers_its_folders(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(stored, "model.safetensors")
    write(tmp_path / "zeros.cf32", np.zeros(2 * WINDOW, np.complex64))
    arguments = ["predict", "model.safetensors", "zeros.cf32"]
    (unknown,) = CliRunner().invoke(app, arguments, catch_exceptions=False).stderr.splitlines()
    assert unknown.startswith("warning: the classifier takes 250,000 samples a second, and these give no rate")
    again = CliRunner().invoke(
        app, [*arguments, "--sample-rate", "250e3", "--precision", "float32"], catch_exceptions=False
    )
    assert "100% silence; transmissions: none" in again.stdout and not again.stderr
    assert again.stdout.endswith(" to model-predictions-2\n")
    assert pd.read_csv("model-predictions-2/windows.csv")["seconds"].tolist() == [0, WINDOW / 250e3]


def test_embeddings_are_coloured_by_label_or_else_by_folder(run, stored, capture, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "draw_embeddings", draw := Mock())
    write_predictions(load_classifier(stored, reject=0), capture, tmp_path / "annotated")
    write_embeddings(load_embedder(run), tmp_path / "annotated", tmp_path / "first")
    assert draw.call_args.args[1] == ["tone"] * 5 + ["=hiss"] * 3 + ["pulses"] * 3
    write_embeddings(load_embedder(run), labelled, tmp_path / "second")
    assert draw.call_args.args[1] == ["=hiss"] * 40 + ["pulses"] * 40 + ["tone"] * 40


def test_arrays_in_memory_give_what_their_file_gives(stored, capture):
    classifier, embedder, samples = load_classifier(stored), load_embedder(stored), np.fromfile(capture, np.complex64)
    from_file = predict(classifier, capture).drop(columns="file")
    assert predict(classifier, torch.tensor(samples), sample_rate=250e3).drop(columns="file").equals(from_file)
    rows = samples[: 10 * WINDOW].reshape(-1, WINDOW).astype(complex)
    assert embed(embedder, rows)[0] == pytest.approx(embed(embedder, capture)[0][:10], abs=1e-4)
    with pytest.raises(rffm.RffmError, match="must be complex"):
        embed(embedder, samples.real)
    with pytest.warns(RecordingWarning, match="10 of 10 windows hold one value"):
        embed(embedder, 0 * rows)


def test_a_classifier_of_clips_leaves_the_noise_around_a_burst_alone(stored):
    generator = np.random.default_rng(0)
    samples = generator.standard_normal((100_000, 2)) @ [0.05, 0.05j]
    samples[40_000:50_000] += np.exp(0.5j * np.arange(10_000))
    (found,) = find_transmissions(load_classifier(stored, reject=0), samples, sample_rate=250e3).itertuples()
    assert (found.label, found.offset, found.samples) == (
        "tone",
        *(pytest.approx(x, abs=150) for x in (40_000, 10_000)),
    )
