"""A regression fixture on PyTorch's own transformer encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rffm.config import Config
from rffm.errors import ConfigError
from rffm.models.base import CausalPatchModel, causal_mask
from rffm_kernels.reference import sdpa
from rffm_kernels.torch_internals import is_stock


class Layer(nn.TransformerEncoderLayer):
    """PyTorch's layer. It also takes one mask for all heads, (B, 1, L, L), and then makes fewer copies."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if src_mask is None or src_mask.dim() != 4 or src_key_padding_mask is not None:
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        if not is_stock(attention := self.self_attn, nn.MultiheadAttention):
            return super().forward(src, src_mask.repeat_interleave(attention.num_heads, 0)[:, 0])
        projected = F.linear(src, attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = (x.transpose(1, 2) for x in projected.unflatten(-1, (3, attention.num_heads, -1)).unbind(2))
        attended = sdpa(q, k, v, src_mask.to(q.dtype)).transpose(1, 2).flatten(2)
        x = self.norm1(src + attention.out_proj(attended))
        return self.norm2(x + self.linear2(F.gelu(self.linear1(x))))


class TinyCausalIQ(CausalPatchModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.model.refuse("model", "options", "kv_heads", "head_width", "recompute")
        if self.max_positions is None:
            raise ConfigError("model.max_positions: tiny_causal_iq learns its positions, and needs their number")
        self.metadata_projection = nn.Linear(1, self.width)
        self.patch_projection = nn.Linear(2 * self.patch_size, self.width)
        self.positions = nn.Parameter(torch.randn(self.max_positions, self.width) * 0.02)
        feed_forward = config.model.feed_forward or 2 * self.width
        layer = Layer(self.width, config.model.query_heads, feed_forward, 0.0, "gelu", batch_first=True)
        self.backbone = nn.TransformerEncoder(layer, config.model.layers, enable_nested_tensor=False)

    def tokens(self, metadata: Tensor, patches: Tensor) -> Tensor:
        tokens = torch.cat([self.metadata_projection(metadata[..., None]), self.patch_projection(patches)], dim=1)
        return tokens + self.positions[: tokens.shape[1]]

    def contextualize(self, tokens: Tensor, mask: Tensor, capacity: int) -> Tensor:
        hidden = self.backbone(tokens, mask=causal_mask(mask).logical_not(), is_causal=False)
        return torch.where(mask[..., None], hidden, 0)
