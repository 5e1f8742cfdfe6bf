"""The mainline model: a Qwen3 decoder on packed tokens. The backbone's weights have Hugging Face's names."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rffm.batch import PREFIX_LENGTH
from rffm.config import Config
from rffm.errors import ConfigError
from rffm.models.base import CausalPatchModel
from rffm.runtime import sizes_of
from rffm_kernels import Packing, Stream, add_rms_norm, attention_block, mlp_block, rope_tables
from rffm_kernels.backends import Sizes


class Weight(nn.Module):
    """A norm's gain or a projection's matrix. The ops do the arithmetic."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=0.02))

    def forward(self) -> Tensor:
        """A call, so that pruning and other hooks that rewrite the weight get their turn."""
        return self.weight

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.weight.shape))


class Attention(nn.Module):
    def __init__(self, width: int, query_heads: int, kv_heads: int, head_width: int) -> None:
        super().__init__()
        self.q_proj = Weight(query_heads * head_width, width)
        self.k_proj = Weight(kv_heads * head_width, width)
        self.v_proj = Weight(kv_heads * head_width, width)
        self.o_proj = Weight(width, query_heads * head_width)
        self.q_norm = Weight(head_width)
        self.k_norm = Weight(head_width)


class MLP(nn.Module):
    def __init__(self, width: int, feed_forward: int) -> None:
        super().__init__()
        self.gate_proj = Weight(feed_forward, width)
        self.up_proj = Weight(feed_forward, width)
        self.down_proj = Weight(width, feed_forward)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.self_attn = Attention(sizes.width, sizes.query_heads, sizes.kv_heads, sizes.head_width)
        self.mlp = MLP(sizes.width, sizes.feed_forward)
        self.input_layernorm = Weight(sizes.width)
        self.post_attention_layernorm = Weight(sizes.width)

    def forward(self, stream: Stream, packing: Packing, rope: tuple[Tensor, Tensor], backend: str) -> Stream:
        attention, mlp = self.self_attn, self.mlp
        stream = attention_block(
            stream,
            packing.offsets,
            packing.max_length,
            rope,
            norm=self.input_layernorm(),
            query=attention.q_proj(),
            key=attention.k_proj(),
            value=attention.v_proj(),
            query_norm=attention.q_norm(),
            key_norm=attention.k_norm(),
            output=attention.o_proj(),
            backend=backend,
        )
        norm = self.post_attention_layernorm()
        return mlp_block(stream, norm, gate=mlp.gate_proj(), up=mlp.up_proj(), down=mlp.down_proj(), backend=backend)


class Qwen3Backbone(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        sizes = sizes_of(config)
        if sizes.head_width % 2:
            raise ConfigError(f"model.head_width: RoPE needs an even width, not {sizes.head_width}")
        self.backend, self.recompute, self.head_width = config.backend, config.model.recompute, sizes.head_width
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(config.model.layers))
        self.norm = Weight(sizes.width)

    def forward(self, tokens: Tensor, mask: Tensor | None = None, capacity: int | None = None) -> Tensor:
        """(B, L, D) to (B, L, D). Invalid tokens are dropped on the way in, and keep their places for RoPE."""
        packing = Packing.of(tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask, capacity)
        rope = rope_tables(packing.positions, self.head_width)
        stream = Stream(packing.pack(tokens))
        hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in self.layers)
        for layer in self.layers:
            if self.recompute and torch.is_grad_enabled():
                stream = checkpoint(
                    layer, stream, packing, rope, self.backend, use_reentrant=False, preserve_rng_state=False
                )
            else:
                stream = layer(stream, packing, rope, self.backend)
            if hooked:  # a hook may change the residual, and not know to change its squares
                stream = Stream(stream.residual, stream.update)
        return packing.unpack(add_rms_norm(stream.residual, stream.update, self.norm(), backend=self.backend)[0])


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
