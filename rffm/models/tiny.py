"""A regression fixture on PyTorch's own transformer encoder."""

import torch
from torch import Tensor, nn

from rffm.config import Config
from rffm.errors import ConfigError
from rffm.models.base import CausalPatchModel


class TinyCausalIQ(CausalPatchModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.model.refuse("model", "options", "kv_heads", "head_width", "recompute")
        if self.max_positions is None:
            raise ConfigError("model.max_positions: tiny_causal_iq learns its positions, and needs their number")
        self.heads = config.model.query_heads
        self.metadata_projection = nn.Linear(1, self.width)
        self.patch_projection = nn.Linear(2 * self.patch_size, self.width)
        self.positions = nn.Parameter(torch.randn(self.max_positions, self.width) * 0.02)
        feed_forward = config.model.feed_forward or 2 * self.width
        layer = nn.TransformerEncoderLayer(self.width, self.heads, feed_forward, 0.0, "gelu", batch_first=True)
        self.backbone = nn.TransformerEncoder(layer, config.model.layers, enable_nested_tensor=False)

    def tokens(self, metadata: Tensor, patches: Tensor) -> Tensor:
        tokens = torch.cat([self.metadata_projection(metadata[..., None]), self.patch_projection(patches)], dim=1)
        return tokens + self.positions[: tokens.shape[1]]

    def contextualize(self, tokens: Tensor, mask: Tensor, capacity: int) -> Tensor:
        key = torch.arange(mask.shape[1], device=mask.device)
        query = key[:, None]
        # Even an invalid position attends to itself. Otherwise it would be NaN under eval(), and that spreads.
        visible = (mask[:, None] & (key < query)) | (key == query)
        hidden = self.backbone(tokens, mask=(~visible).repeat_interleave(self.heads, dim=0), is_causal=False)
        return torch.where(mask[..., None], hidden, 0)
