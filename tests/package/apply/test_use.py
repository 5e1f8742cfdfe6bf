import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import sigmf
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

import rffm
from rffm.apply import (
    Card,
    Classifier,
    Embedder,
    embed,
    export_onnx,
    export_transformers,
    exportable,
    load_classifier,
    load_embedder,
    predict,
    write_embeddings,
    write_predictions,
)
from rffm.cli import app
from rffm.recordings import RecordingWarning
from tests.package.apply.signals import WINDOW, signal, write
from tests.support import toy_config


@pytest.fixture
def capture(tmp_path):
    """Five windows of tone, three of hiss, and two and a half of pulses."""
    generator = np.random.default_rng(2)
    parts = [signal(name, int(n * WINDOW), generator) for name, n in [("tone", 5), ("=hiss", 3), ("pulses", 2.5)]]
    return write(tmp_path / "in" / "g1_433M_250k.cf32", np.concatenate(parts))


def test_predictions_cover_a_recording(stored, capture):
    table = predict(load_classifier(stored), capture)
    assert table["label"].tolist() == ["tone"] * 5 + ["=hiss"] * 3 + ["pulses"] * 3
    assert table["offset"].tolist() == [*range(0, 10 * WINDOW, WINDOW), 9.5 * WINDOW]
    assert table["seconds"][1] == WINDOW / 250e3
    assert table["confidence"].between(0.5, 1).all()
    assert len(predict(load_classifier(stored), rffm.open_recording(capture), hop=WINDOW // 2)) == 20


@pytest.mark.parametrize("form", ["bare", "npy"])
def test_annotations_are_sigmf_and_leave_the_recording_alone(form, stored, capture, tmp_path):
    samples = np.fromfile(capture, np.complex64)
    if form == "npy":
        np.save(capture := tmp_path / "a.npy", samples)
    before = capture.read_bytes()
    write_predictions(load_classifier(stored), capture, tmp_path / "out")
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


def test_what_cannot_be_predicted_is_named_and_leaves_nothing(stored, capture, tmp_path):
    classifier, samples = load_classifier(stored), np.fromfile(capture, np.complex64)
    short = write(tmp_path / "short.cf32", samples[: WINDOW - 1])
    for path, message in [
        (short, "shorter than the model's window of 64"),
        (write(tmp_path / "g_433M_1000k.cf32", samples), "trained on 250,000"),
        (write(tmp_path / "bad.cf32", np.append(np.tile(samples, 200), np.complex64("nan"))), "is NaN or infinite"),
    ]:
        with pytest.raises(rffm.RffmError, match=message):
            write_predictions(classifier, path, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.warns(RecordingWarning, match="left out: .*short.cf32"):
        assert len(predict(classifier, [short, capture])) == 11
    with pytest.raises(rffm.RffmError, match="nothing is overwritten"):
        write_predictions(classifier, capture, capture.parent)


def test_a_vector_pools_the_pretrained_states(run, capture, tmp_path):
    vectors, table = embed(load_embedder(run), capture)
    model, samples = rffm.load_pretrained(run), rffm.open_recording(capture).read(table["offset"][3], WINDOW)
    states = model(model.prepare(samples[None])).hidden_states[0, 3:].detach().cpu()
    expected = torch.cat([states.mean(0), states.std(0, correction=0)])
    assert_close(torch.from_numpy(vectors[3]), expected, rtol=1e-3, atol=1e-4)
    assert write_embeddings(load_embedder(run), capture, tmp_path / "out") == 11
    assert np.array_equal(np.load(tmp_path / "out" / "vectors.npy"), vectors)
    assert pd.read_csv(tmp_path / "out" / "windows.csv").equals(table)
    assert (tmp_path / "out" / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["cnn", "cldnn", "qwen3", "tiny"])
def test_onnx_gives_the_same_outputs_at_any_batch_size(kind, stored, tmp_path):
    if kind == "tiny":
        model = Embedder(rffm.build_task(toy_config("auto", "tiny")).model, 30)
    elif kind == "qwen3":
        model = load_classifier(stored)
    else:
        model = Classifier(Card(architecture=kind, input_samples=16, labels=("a", "b"), label_name="Label"))
    export_onnx(model, tmp_path / "model.onnx")
    session, x = onnxruntime.InferenceSession(tmp_path / "model.onnx"), 1e5 * torch.randn(9, 1, 2, model.input_samples)
    assert_close(torch.from_numpy(session.run(None, {"iq": x.numpy()})[0]), model.outputs(x), rtol=1e-3, atol=1e-3)
    if kind != "tiny":
        assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == model.encoder.labels


def test_an_export_that_disagrees_is_not_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(exportable, "EPS", 1.0)
    with pytest.raises(rffm.RffmError, match="onnxruntime differs"):
        export_onnx(load_embedder(run), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


def test_transformers_loads_the_backbone(run, tmp_path):
    from transformers import AutoModel

    export_transformers(load_embedder(run), tmp_path)
    model, (theirs, info) = (
        rffm.load_pretrained(run, "cpu"),
        AutoModel.from_pretrained(tmp_path, output_loading_info=True),
    )
    assert not any(info.values())
    batch, weights = (
        model.prepare(torch.randn(2, 64, dtype=torch.complex64)),
        load_file(tmp_path / "tokens.safetensors"),
    )
    tokens = batch.patches @ weights["patch_projection.weight"].T + weights["patch_projection.bias"]
    assert_close(
        theirs(inputs_embeds=tokens).last_hidden_state, model(batch).hidden_states[:, 3:], rtol=1e-4, atol=1e-4
    )


def test_evaluate_prints_and_draws(stored, labelled, tmp_path):
    arguments = ["evaluate", str(stored), str(labelled), "--by", "File"]
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)
    assert report["accuracy"] == np.trace(report["confusion"]) / 120 > 0.95
    assert [len(rows) for rows in report["by"].values()] == [3, 30]
    text = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path)], catch_exceptions=False).stdout
    assert text.startswith(f"accuracy {report['accuracy']:.1%}, on 120 windows")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["accuracy.png", "confusion.png"]
