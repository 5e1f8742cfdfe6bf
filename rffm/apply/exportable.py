"""Stand-ins for the layers that the ONNX exporter cannot follow, or follows one time step at a time."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rffm.batch import PREFIX_LENGTH
from rffm.models.qwen3 import Qwen3Backbone, Qwen3CausalIQ
from rffm.nn.model import CLDNN, Model
from rffm_kernels import rope_tables
from rffm_kernels.reference import qk_norm_rope, rms_norm

EPS = 1e-6


def exportable(model: Model) -> Model:
    """A copy on the CPU that is good only for export."""
    plain = copy.deepcopy(model).cpu().float()
    for module in list(plain.modules()):
        if isinstance(module, Qwen3CausalIQ):
            module.add_module("backbone", Unpacked(module.backbone, -(-model.input_samples // module.patch_size)))
        elif isinstance(module, CLDNN):
            module.add_module("gru", OneGRU(module.gru))
    return plain.eval()


class Unpacked(nn.Module):
    """The backbone, for windows that are all whole and have no metadata."""

    def __init__(self, backbone: Qwen3Backbone, patches: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.cos, self.sin = map(nn.Buffer, rope_tables(PREFIX_LENGTH + torch.arange(patches), backbone.head_width))

    def forward(self, tokens: Tensor, mask: Tensor, capacity: int) -> Tensor:
        x = tokens[:, PREFIX_LENGTH:]
        layer: Any
        for layer in self.backbone.layers:
            x = x + self._attend(rms_norm(x, layer.input_layernorm(), EPS), layer.self_attn)
            normed, mlp = rms_norm(x, layer.post_attention_layernorm(), EPS), layer.mlp
            gated = F.silu(F.linear(normed, mlp.gate_proj())) * F.linear(normed, mlp.up_proj())
            x = x + F.linear(gated, mlp.down_proj())
        return F.pad(rms_norm(x, self.backbone.norm(), EPS), (0, 0, PREFIX_LENGTH, 0))

    def _attend(self, x: Tensor, attention: Any) -> Tensor:
        weights = attention.q_proj(), attention.k_proj(), attention.v_proj()
        q, k, v = (F.linear(x, weight).unflatten(-1, (-1, self.backbone.head_width)) for weight in weights)
        q, k = qk_norm_rope(q, k, attention.q_norm(), attention.k_norm(), self.cos, self.sin, EPS)
        q, k, v = (heads.repeat_interleave(q.shape[2] // heads.shape[2], dim=2).transpose(1, 2) for heads in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.linear(attended.transpose(1, 2).flatten(2), attention.o_proj())


class OneGRU(nn.Module):
    """ONNX's own op. Its gates are update, reset and new, and torch's are reset, update and new."""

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
