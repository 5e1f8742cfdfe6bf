"""Models for other runtimes: ONNX, and a folder for `transformers`."""

import contextlib
import copy
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from rffm.apply.classifier import Classifier, WithEmbedding
from rffm.apply.embedder import Embedder, Patches, Preparation
from rffm.errors import RffmError
from rffm.files import atomically, claim_file, new_folder
from rffm.models.qwen3 import EPS, Qwen3CausalIQ
from rffm.nn.model import CLDNN, Model

TOLERANCE = 2e-3  # of the largest output


def export_onnx(model: Model, out: str | Path, unknown: bool = False) -> float:
    """Write any classifier or embedder as a new file, if onnxruntime agrees with it. Returns their relative difference.

    The input `iq` is float32 (batch, 1, 2, T). The output is `logits`, or an embedder's `vectors`. A classifier of
    transmissions, or any with `unknown`, has a second output: the whitened `embedding`, which tells what is unknown.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    except ImportError as error:
        raise RffmError("ONNX export needs more packages: pip install onnx onnxruntime onnxscript") from error
    path, x = claim_file(out), _examples(model.input_samples)
    calibration = model.calibration if isinstance(model, Classifier) else None
    if unknown and not calibration:
        raise RffmError("this model has no threshold for unknown. A classifier that is trained now gets one")
    metadata, names, plain = {}, ["vectors" if isinstance(model, Embedder) else "logits"], _exportable(model)
    expected: tuple[Tensor, ...] = (model.outputs(x),)
    if isinstance(model, Classifier):
        metadata = model.card.model_dump() | (calibration.described(model.reject) if calibration else {})
        if calibration and (unknown or model.card.inputs == "transmissions"):
            names, plain = [*names, "embedding"], _Whitened(plain, calibration.whitening)
            expected = plain.split(WithEmbedding(model).outputs(x))
    graph = _trace(_Float32Ends(plain), x[:2], names)
    ClearMetadataAndDocStringPass()(graph.model)  # each node has a stack trace, with the paths of this machine
    graph.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    with atomically(path) as partial:
        graph.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        runs = [map(torch.from_numpy, session.run(None, {"iq": part.numpy()})) for part in (x[:1], x[1:])]
        pairs = zip(map(torch.cat, zip(*runs, strict=True)), expected, strict=True)
        difference = float(torch.stack([(a - b).abs().max() / b.abs().max().clamp_min(1e-6) for a, b in pairs]).max())
        if not difference <= TOLERANCE:
            raise RffmError(f"onnxruntime differs from the model by {difference:.1e}, so {path} was not written")
    return difference


def export_transformers(model: Classifier | Embedder, out: str | Path) -> None:
    """A new folder for `AutoModel.from_pretrained`, with the layers before the backbone in `tokens.safetensors`."""
    causal = next((module for module in model.modules() if isinstance(module, Qwen3CausalIQ)), None)
    if causal is None:
        raise RffmError("only a Qwen3 backbone has a form in transformers. This model can go to ONNX")
    backbone, weights = causal.backbone, {name: x.cpu().clone() for name, x in causal.state_dict().items()}
    inner = {name: weights.pop(f"backbone.{name}") for name in backbone.state_dict()}
    config = {
        "model_type": "qwen3",
        "architectures": ["Qwen3Model"],
        "vocab_size": 1,  # it is given inputs_embeds
        "hidden_size": causal.width,
        "num_hidden_layers": len(backbone.layers),
        "num_attention_heads": len(inner["layers.0.self_attn.q_proj.weight"]) // backbone.head_width,
        "num_key_value_heads": len(inner["layers.0.self_attn.k_proj.weight"]) // backbone.head_width,
        "head_dim": backbone.head_width,
        "intermediate_size": len(inner["layers.0.mlp.up_proj.weight"]),
        "rms_norm_eps": EPS,
        "rope_theta": 10_000.0,
        "rffm": {
            "patch_size": causal.patch_size,
            "remove_carrier": causal.remove_carrier,
            "remove_dc": causal.remove_dc,
        },
    }
    inner["embed_tokens.weight"] = torch.zeros(1, causal.width)
    with new_folder(out) as folder:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        (folder / "model.safetensors").write_bytes(save(inner, {"format": "pt"}))
        (folder / "tokens.safetensors").write_bytes(save(weights))


def _exportable(model: Model) -> Any:
    """Return a copy on the CPU that is good only for export."""
    twin = copy.deepcopy(model).cpu().float()
    for module in list(twin.modules()):
        if isinstance(module, CLDNN):
            module.add_module("gru", _OnnxGRU(module.gru))
    return twin.eval()


class _Float32Ends(nn.Module):
    """The same model, in a form that survives OpenVINO, which has no float64 and by default computes in bf16.

    In bf16 a carrier's phase, which reaches thousands of radians, is noise. OpenVINO keeps float32 for every node that
    reaches an output without passing a GEMM or a convolution. So the prepared windows, and the embedding that a head
    standardizes, are added to the first output with a factor of zero.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        kept: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, Patches | Preparation):
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: _unit_peak(*inputs)))
                    hooks.enter_context(module.register_forward_hook(lambda _, inputs, y: kept.append(y)))
                elif isinstance(module, Classifier) and isinstance(module.front, Embedder):
                    *_, linear = module.head.children()
                    hooks.enter_context(linear.register_forward_pre_hook(lambda _, inputs: kept.extend(inputs)))
            first, *others = outputs if isinstance(outputs := self.model(x), tuple) else [outputs]
        for y in kept:
            first = first + 0 * y.flatten(1).mean(1).view(-1, *[1] * (first.dim() - 1))
        return first, *others


def _unit_peak(x: Tensor) -> Tensor:
    """Scale each example to a peak of 1, so that its squares neither overflow nor vanish in float32."""
    peak = x.abs().amax((1, 2, 3), keepdim=True)
    return x / torch.where(peak > 0, peak, 1)


class _Whitened(nn.Module):
    """A classifier's logits, and its embedding in the coordinates where distances from the classes are measured."""

    def __init__(self, classifier: Any, whitening: Tensor) -> None:
        super().__init__()
        self.model, self.whitening = WithEmbedding(classifier), nn.Buffer(whitening)
        self.eval()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.split(self.model(x))

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        width = len(self.whitening)
        return outputs[:, :-width], outputs[:, -width:] @ self.whitening


class _OnnxGRU(nn.Module):
    """ONNX's own op, in place of an unrolled loop. Its gates are update, reset, new; torch's are reset, update, new."""

    def __init__(self, gru: nn.GRU) -> None:
        super().__init__()
        self.size = gru.hidden_size
        inputs, hidden, *biases = (x.detach().unflatten(0, (3, -1))[[1, 0, 2]].flatten(0, 1) for x in gru.parameters())
        self.inputs, self.hidden, self.biases = (nn.Buffer(x[None]) for x in (inputs, hidden, torch.cat(biases)))

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        arguments = x.transpose(0, 1), self.inputs, self.hidden, self.biases
        settings = {"hidden_size": self.size, "linear_before_reset": 1}
        shape = x.shape[1], 1, x.shape[0], self.size
        states = torch.onnx.ops.symbolic("GRU", arguments, settings, dtype=x.dtype, shape=shape)  # type: ignore[arg-type]
        return states[:, 0].transpose(0, 1), None


def _trace(model: nn.Module, x: Tensor, outputs: list[str]) -> Any:
    batch, disabled = torch.export.Dim("batch"), logging.root.manager.disable
    logging.disable(logging.WARNING)  # the exporter has much to say of itself
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            return torch.onnx.export(
                model, (x,), input_names=["iq"], output_names=outputs, dynamic_shapes=({0: batch},), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise RffmError(f"this model has no form in ONNX: {error.__cause__ or error}") from error
    finally:
        logging.disable(disabled)


def _examples(size: int) -> Tensor:
    """Tones in noise, at gains from 1e-4 to 1e4, and silence."""
    generator = torch.Generator().manual_seed(0)
    angles = (6 * torch.rand(6, 1, generator=generator) - 3) * torch.arange(size)
    x = torch.stack([angles.cos(), angles.sin()], dim=1) + torch.randn(6, 2, size, generator=generator) / 2
    return (x * torch.tensor([1, 1, 1e-4, 1e4, 30, 0])[:, None, None])[:, None]
