import json

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import rffm
from rffm.apply import (
    Card,
    Classifier,
    Embedder,
    export_onnx,
    export_transformers,
    load_classifier,
    load_embedder,
)
from rffm.nn.model import Model
from tests.support import toy_config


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
    x[::2] += 2e5  # a DC offset
    assert_close(torch.from_numpy(session.run(None, {"iq": x.numpy()})[0]), model.outputs(x), rtol=1e-3, atol=1e-3)
    assert b"preparation.py" not in (tmp_path / "model.onnx").read_bytes()
    if kind != "tiny":
        assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == model.encoder.labels


class Fickle(Model):
    def __init__(self):
        super().__init__(input_samples=4, n_classes=8)

    def forward(self, x):
        return x.flatten(1) * (2 if torch.compiler.is_exporting() else 1)


def test_an_export_that_disagrees_is_not_written(tmp_path):
    with pytest.raises(rffm.RffmError, match="onnxruntime differs"):
        export_onnx(Fickle(), tmp_path / "model.onnx")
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
