"""The mainline model: a Qwen3 decoder on packed tokens. The backbone's weights have Hugging Face's names.

The modules' forward passes are the definition. A layer whose modules are all stock computes the same in two fused
blocks; one that has a module replaced, wrapped or hooked calls its modules.
"""

from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rffm.batch import PREFIX_LENGTH
from rffm.config import Config
from rffm.errors import ConfigError
from rffm.models.base import CausalPatchModel, causal_mask
from rffm.runtime import sizes_of
from rffm_kernels import (
    Packing,
    Stream,
    add_rms_norm,
    attention_block,
    causal_attention,
    locate_tiles,
    mlp_block,
    rope_tables,
)
from rffm_kernels.reference import rms_norm, rope, sdpa
from rffm_kernels.torch_internals import is_stock, is_traced, member
from rffm_kernels.variants import Sizes

EPS = 1e-6


class Packed:
    """The valid tokens of a batch as rows, (T, D), so that padding costs nothing and attention needs no mask.

    It is no tuple or dataclass, so a wrapper that casts a layer's arguments, as FSDP does, leaves the angles float32.
    """

    def __init__(self, mask: Tensor, capacity: int | None, backbone: "Qwen3Backbone") -> None:
        self.packing, self.backend = Packing.of(mask, capacity), backbone.backend
        self.spare_memory = backbone.spare_memory
        self.angles = rope_tables(self.packing.positions, backbone.head_width)
        self.tile_map = locate_tiles(self.packing.offsets, self.packing.places.shape[0], backbone.group, self.backend)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return causal_attention(q, k, v, self.packing.offsets, self.packing.max_length, self.backend)


class Padded:
    """Every position, (B, L, D), on torch's own ops. A graph that is traced this way serves any batch and mask."""

    def __init__(self, tokens: Tensor, mask: Tensor | None, head_width: int) -> None:
        self.visible = None if mask is None else causal_mask(mask)
        self.angles = rope_tables(torch.arange(tokens.shape[1], device=tokens.device), head_width)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), self.visible).transpose(1, 2)


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a bias-free layer with Qwen3's initial weights. On `meta`, torch's own initialization draws nothing."""
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=0.02))
    return layer


class RMSNorm(nn.RMSNorm):
    """It computes in float32 and keeps its input's dtype, under autocast too."""

    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps).to(x.dtype)


class Attention(nn.Module):
    """Grouped-query causal attention, with QK-Norm and RoPE."""

    def __init__(self, width: int, query_heads: int, kv_heads: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.q_proj = linear(width, query_heads * head_width)
        self.k_proj = linear(width, kv_heads * head_width)
        self.v_proj = linear(width, kv_heads * head_width)
        self.o_proj = linear(query_heads * head_width, width)
        self.q_norm = RMSNorm(head_width, EPS)
        self.k_norm = RMSNorm(head_width, EPS)

    def forward(self, x: Tensor, sequences: Packed | Padded) -> Tensor:
        heads = (-1, self.head_width)
        q = rope(self.q_norm(self.q_proj(x).unflatten(-1, heads)), *sequences.angles)
        k = rope(self.k_norm(self.k_proj(x).unflatten(-1, heads)), *sequences.angles)
        v = self.v_proj(x).unflatten(-1, heads)
        return self.o_proj(sequences.attend(q, k, v).flatten(-2))


class MLP(nn.Module):
    """SwiGLU."""

    def __init__(self, width: int, feed_forward: int) -> None:
        super().__init__()
        self.gate_proj = linear(width, feed_forward)
        self.up_proj = linear(width, feed_forward)
        self.down_proj = linear(feed_forward, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.self_attn = Attention(sizes.width, sizes.query_heads, sizes.kv_heads, sizes.head_width)
        self.mlp = MLP(sizes.width, sizes.feed_forward)
        self.input_layernorm = RMSNorm(sizes.width, EPS)
        self.post_attention_layernorm = RMSNorm(sizes.width, EPS)

    def forward(self, stream: Stream, sequences: Packed | Padded) -> Stream:
        if isinstance(sequences, Packed) and (weights := self.stock_weights()):
            return self._fused(stream, sequences, weights)
        x = stream.value()
        x = x + self.self_attn(self.input_layernorm(x), sequences)
        x = x + self.mlp(self.post_attention_layernorm(x))
        return Stream(x)

    def stock_weights(self) -> list[Tensor]:
        """Return the weights as the two blocks take them, or none if a module is replaced, wrapped or hooked."""
        attention, mlp, weights = member(self, "self_attn"), member(self, "mlp"), []
        if not (is_stock(attention, Attention) and is_stock(mlp, MLP)):
            return []
        for parent, names in (
            (self, ["input_layernorm"]),
            (attention, ["q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "o_proj"]),
            (self, ["post_attention_layernorm"]),
            (mlp, ["gate_proj", "up_proj", "down_proj"]),
        ):
            for name in names:
                module = member(parent, name)
                stock = is_stock(module, RMSNorm, eps=EPS) if "norm" in name else is_stock(module, nn.Linear, bias=None)
                if not stock:
                    return []
                weights.append(member(module, "weight"))
        return weights

    def _fused(self, stream: Stream, sequences: Packed, weights: list[Any]) -> Stream:
        packing = sequences.packing
        options: list[Any] = [EPS, sequences.backend, sequences.spare_memory]
        arguments: list[Any] = [*weights[:7], *options, sequences.tile_map]
        stream = attention_block(stream, packing.offsets, packing.max_length, sequences.angles, *arguments)
        return mlp_block(stream, *weights[7:], *options)


class Qwen3Backbone(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        sizes = sizes_of(config)
        if sizes.head_width % 2:
            raise ConfigError(f"model.head_width: RoPE needs an even width, not {sizes.head_width}")
        self.backend, self.recompute, self.head_width = config.backend, config.model.recompute, sizes.head_width
        self.group = sizes.query_heads // sizes.kv_heads
        self.spare_memory = False  # whether autotuning may choose kernels that keep more for the backward pass
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(config.model.layers))
        self.norm = RMSNorm(sizes.width, EPS)

    def forward(self, tokens: Tensor, mask: Tensor | None = None, capacity: int | None = None) -> Tensor:
        """(B, L, D) to (B, L, D), zero at invalid tokens. These are skipped, and keep their positions for RoPE."""
        if is_traced():
            return self._padded(tokens, mask)
        mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
        sequences = Packed(mask, capacity, self)
        stream = Stream(sequences.packing.pack(tokens))
        stock = all(is_stock(layer, Layer) for layer in self.layers)
        for layer in self.layers:
            if self.recompute and torch.is_grad_enabled():
                stream = checkpoint(layer, stream, sequences, use_reentrant=False)
            else:
                stream = layer(stream, sequences)
            if not stock:  # a hook or a wrapper may change the residual, and not know to change its squares
                stream = Stream(stream.residual, stream.update)
        if not is_stock(self.norm, RMSNorm):
            return sequences.packing.unpack(self.norm(stream.value()))
        normed, _ = add_rms_norm(stream.residual, stream.update, self.norm.weight, self.norm.eps, self.backend)
        return sequences.packing.unpack(normed)

    def _padded(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        def valid_only(x: Tensor) -> Tensor:
            return x if mask is None else torch.where(mask[..., None], x, 0)

        stream, sequences = Stream(valid_only(tokens)), Padded(tokens, mask, self.head_width)
        for layer in self.layers:
            stream = layer(stream, sequences)
        return valid_only(self.norm(stream.value()))


class Qwen3CausalIQ(CausalPatchModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.model.refuse("model", "options")
        # RoPE knows only distances, so each field has a projection of its own to say which it is.
        self.metadata_weight = nn.Parameter(torch.randn(PREFIX_LENGTH, self.width) / 2)
        self.metadata_bias = nn.Parameter(torch.randn(PREFIX_LENGTH, self.width) / 2)
        self.patch_projection = nn.Linear(2 * self.patch_size, self.width)
        self.backbone = Qwen3Backbone(config)

    def tokens(self, metadata: Tensor, patches: Tensor) -> Tensor:
        patch_tokens = self.patch_projection(patches)
        metadata_tokens = metadata[..., None] * self.metadata_weight + self.metadata_bias
        return torch.cat([metadata_tokens.to(patch_tokens.dtype), patch_tokens], dim=1)

    def contextualize(self, tokens: Tensor, mask: Tensor, capacity: int) -> Tensor:
        return self.backbone(tokens, mask, capacity)

    def patch_states(self, patches: Tensor) -> Tensor:
        if is_traced() and self.stock_weights():  # RoPE knows only distances, so the graph needs no mask
            return self.backbone(self.patch_projection(patches))
        return super().patch_states(patches)

    def stock_weights(self) -> list[Tensor]:
        """Return the weights as `embed` in the kernels takes them, or none if a module is not stock."""
        projection, backbone = member(self, "patch_projection"), member(self, "backbone")
        stock = is_stock(self, Qwen3CausalIQ) and is_stock(projection, nn.Linear) and is_stock(backbone, Qwen3Backbone)
        if not stock or not vars(self).keys().isdisjoint(("tokens", "contextualize", "patch_states")):  # or is patched
            return []
        layers: list[Any] = [x.stock_weights() if is_stock(x, Layer) else [] for x in member(backbone, "layers")]
        norm, bias = member(backbone, "norm"), member(projection, "bias")
        if not (layers and all(layers) and is_stock(norm, RMSNorm, eps=EPS)) or bias is None:
            return []
        return [member(projection, "weight"), bias, member(norm, "weight"), *chain.from_iterable(layers)]
