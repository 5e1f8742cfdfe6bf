import json

import onnx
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


def as_openvino_in_bf16(path):
    """Return a session that rounds to bf16 wherever OpenVINO's CPU plugin may (`Graph::EnforceInferencePrecision`).

    That is at every node but those which reach an output without passing a GEMM, a convolution or an RNN. It rounds
    more often than the plugin, which fuses nodes.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, matrix_ops = model.graph, ("MatMul", "Gemm", "Conv", "GRU")
    dtypes = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    dtypes |= {x.name: x.data_type for x in graph.initializer}
    exact, constant, nodes = {x.name for x in graph.output}, {"", *(x.name for x in graph.initializer)}, []
    for node in reversed(graph.node):
        if node.op_type not in matrix_ops and exact.intersection(node.output):
            exact.update(node.input)

    def rounded(source, target, like):
        if dtypes.get(like) not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
            return [onnx.helper.make_node("Identity", [source], [target])]
        down = onnx.helper.make_node("Cast", [source], [target + " bf16"], to=onnx.TensorProto.BFLOAT16)
        return [down, onnx.helper.make_node("Cast", down.output, [target], to=dtypes[like])]

    for number, node in enumerate(graph.node):
        after = []
        if constant.issuperset(node.input):
            constant.update(node.output)
        elif node.op_type in matrix_ops or not exact.intersection(node.output):
            for i, name in enumerate(node.input):
                if name and (node.op_type in matrix_ops or name not in constant):
                    node.input[i] = f"input {i} of {number}"
                    nodes += rounded(name, node.input[i], name)
            for i, name in enumerate(node.output):
                node.output[i] = f"output {i} of {number}"
                after += rounded(node.output[i], name, name)
        nodes += [node, *after]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "bf16", graph.input, graph.output, graph.initializer))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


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
    tones = (torch.tensor([[-2.9], [0.7], [2.2]]) * torch.arange(model.input_samples) * 1j).exp()
    x = torch.view_as_real(tones + torch.randn_like(tones) / 5).mT[:, None]
    lowered, expected = as_openvino_in_bf16(tmp_path / "model.onnx"), model.outputs(x)
    found = torch.from_numpy(lowered.run(None, {"iq": x.numpy()})[0])
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert len(session.get_outputs()) == 1  # only a classifier of transmissions has a second unasked
    assert b"embedder.py" not in (tmp_path / "model.onnx").read_bytes()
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
