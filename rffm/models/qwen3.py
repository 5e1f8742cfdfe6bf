"""The mainline model: a Qwen3 decoder on packed tokens. The backbone's weights have Hugging Face's names."""

import torch
from torch import Tensor, nn

from rffm.batch import PREFIX_LENGTH
from rffm.config import Config, ModelConfig
from rffm.errors import ConfigError
from rffm.models.base import CausalPatchModel
from rffm_kernels import Packing, Stream, add_rms_norm, attention_block, mlp_block, rope_tables


class Weight(nn.Module):
    """A norm's gain or a projection's matrix. The ops do the arithmetic."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=0.02))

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
    def __init__(self, config: ModelConfig, head_width: int) -> None:
        super().__init__()
        self.self_attn = Attention(config.width, config.query_heads, config.kv_heads or config.query_heads, head_width)
        self.mlp = MLP(config.width, config.feed_forward or 3 * config.width)
        self.input_layernorm = Weight(config.width)
        self.post_attention_layernorm = Weight(config.width)

    def forward(self, stream: Stream, packing: Packing, rope: tuple[Tensor, Tensor], backend: str) -> Stream:
        attention, mlp = self.self_attn, self.mlp
        stream = attention_block(
            stream,
            packing,
            rope,
            norm=self.input_layernorm.weight,
            query=attention.q_proj.weight,
            key=attention.k_proj.weight,
            value=attention.v_proj.weight,
            query_norm=attention.q_norm.weight,
            key_norm=attention.k_norm.weight,
            output=attention.o_proj.weight,
            backend=backend,
        )
        return mlp_block(
            stream,
            norm=self.post_attention_layernorm.weight,
            gate=mlp.gate_proj.weight,
            up=mlp.up_proj.weight,
            down=mlp.down_proj.weight,
            backend=backend,
        )


class Qwen3Backbone(nn.Module):
    def __init__(self, config: ModelConfig, backend: str = "auto") -> None:
        super().__init__()
        self.backend = backend
        self.head_width = config.head_width or config.width // config.query_heads
        if self.head_width % 2:
            raise ConfigError(f"model.head_width: RoPE needs an even width, not {self.head_width}")
        self.layers = nn.ModuleList(Layer(config, self.head_width) for _ in range(config.layers))
        self.norm = Weight(config.width)

    def forward(self, tokens: Tensor, mask: Tensor | None = None, capacity: int | None = None) -> Tensor:
        """(B, L, D) to (B, L, D). Invalid tokens are dropped on the way in, and keep their places for RoPE."""
        packing = Packing.of(tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask, capacity)
        rope = rope_tables(packing.positions, self.head_width)
        stream = Stream(packing.pack(tokens))
        for layer in self.layers:
            stream = layer(stream, packing, rope, self.backend)
        return packing.unpack(add_rms_norm(*stream, self.norm.weight, backend=self.backend)[0])


class Qwen3CausalIQ(CausalPatchModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.model.refuse("model", "options")
        # RoPE knows only distances, so each field has a projection of its own to say which it is.
        self.metadata_weight = nn.Parameter(torch.randn(PREFIX_LENGTH, self.width) / 2)
        self.metadata_bias = nn.Parameter(torch.randn(PREFIX_LENGTH, self.width) / 2)
        self.patch_projection = nn.Linear(2 * self.patch_size, self.width)
        self.backbone = Qwen3Backbone(config.model, config.backend)

    def tokens(self, metadata: Tensor, patches: Tensor) -> Tensor:
        patch_tokens = self.patch_projection(patches)
        metadata_tokens = metadata[..., None] * self.metadata_weight + self.metadata_bias
        return torch.cat([metadata_tokens.to(patch_tokens.dtype), patch_tokens], dim=1)

    def contextualize(self, tokens: Tensor, mask: Tensor, capacity: int) -> Tensor:
        return self.backbone(tokens, mask, capacity)
