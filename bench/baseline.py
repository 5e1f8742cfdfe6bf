"""What a user would write instead: the same model on Hugging Face's Qwen3Model, SDPA and fused AdamW."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3Model
from transformers.models.qwen3 import modeling_qwen3

from rffm import Config, PatchBatch
from rffm.config import ModelConfig
from rffm.models.base import log_scale


def qwen3_model(model: ModelConfig) -> Qwen3Model:
    config = Qwen3Config(
        vocab_size=1,
        hidden_size=model.width,
        intermediate_size=model.feed_forward,
        num_hidden_layers=model.layers,
        num_attention_heads=model.query_heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_width,
        use_cache=False,
        attn_implementation="sdpa",
    )
    backbone = Qwen3Model(config)
    del backbone.embed_tokens
    return backbone


class TinyBackbone(nn.Module):
    """The baseline of the tiny model is plain PyTorch."""

    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            model.width, model.query_heads, 2 * model.width, 0.0, "gelu", batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, model.layers, enable_nested_tensor=False)
        self.positions = nn.Parameter(torch.randn(model.max_positions, model.width) * 0.02)

    def forward(self, inputs_embeds: Tensor, attention_mask: Tensor | dict) -> SimpleNamespace:
        length, masked = inputs_embeds.shape[1], isinstance(attention_mask, Tensor)
        causal = torch.ones(length, length, dtype=torch.bool, device=inputs_embeds.device).triu(1)
        tokens = inputs_embeds + self.positions[:length]
        hidden = self.encoder(tokens, causal, ~attention_mask if masked else None, is_causal=not masked)
        return SimpleNamespace(last_hidden_state=hidden)


class BaselineTask(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        width, elements = model.width, 2 * model.patch_size
        self.metadata_weight = nn.Parameter(torch.randn(3, width))
        self.metadata_bias = nn.Parameter(torch.randn(3, width))
        self.patch_projection = nn.Linear(elements, width)
        self.backbone = TinyBackbone(model) if model.name == "tiny_causal_iq" else qwen3_model(model)
        self.head = nn.Sequential(nn.Linear(width, width // 2), nn.GELU(), nn.Linear(width // 2, elements))

    def forward(self, batch: PatchBatch, needs_mask: bool) -> tuple[Tensor, Tensor]:
        """The loss, and whether the inputs and outputs are finite."""
        metadata, patches = batch.valid_metadata, batch.valid_patches
        prefix = log_scale(metadata).float()[..., None] * self.metadata_weight + self.metadata_bias
        tokens = torch.cat([prefix, self.patch_projection(patches)], dim=1)
        # Padding at the end needs no mask under causal attention. Missing metadata does. Handing over the finished
        # mask keeps transformers from building a dense one under compile, where SDPA's causal kernel would do.
        mask = batch.token_mask if needs_mask else {"full_attention": None}
        hidden = self.backbone(inputs_embeds=tokens, attention_mask=mask).last_hidden_state
        predictions = self.head(hidden[:, 3:-1]).float()

        counted = batch.element_mask[:, 1:] & batch.patch_mask[:, :-1, None]
        count = counted.sum(-1, keepdim=True).clamp_min(1)
        centered = (patches[:, 1:] - patches[:, 1:].sum(-1, keepdim=True) / count) * counted
        targets = centered * (centered.square().sum(-1, keepdim=True) / count + 1e-6).rsqrt()
        loss = ((predictions - targets) * counted).square().sum() / counted.sum()
        return loss, torch.stack([x.detach().sum().isfinite() for x in (metadata, patches, hidden, loss)]).all()


def with_liger(task: BaselineTask) -> Callable[..., Any]:
    """Liger patches the model and also transformers' own module. The second would reach every other variant, so here it
    holds only during this one's calls."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    with mock.patch.dict(vars(modeling_qwen3)):
        apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=False, model=task.backbone)
        rope = modeling_qwen3.apply_rotary_pos_emb
    return mock.patch.object(modeling_qwen3, "apply_rotary_pos_emb", rope)(task.forward)


class BaselineStep:
    """The same five checks and clipping, batched, with the update gated on the device and one host sync."""

    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype, variant: str) -> None:
        self.task, self.device, self.dtype = BaselineTask(config.model).to(device), device, dtype
        self.parameters = list(self.task.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, config.optimizer.learning_rate, fused=True)
        if "liger" in variant:
            self.forward = with_liger(self.task)
        else:
            mode = "reduce-overhead" if "graphs" in variant else None
            self.forward = torch.compile(self.task, mode=mode, dynamic=False) if "compiled" in variant else self.task

    def __call__(self, batch: PatchBatch, needs_mask: bool) -> float:
        finite = self._weights_finite()
        self.optimizer.zero_grad()
        loss, forward_finite = self._forward(batch, needs_mask)
        loss.backward()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self.parameters], foreach=True)
        finite = finite & forward_finite & norm.isfinite()
        self.optimizer.found_inf, self.optimizer.grad_scale = (~finite).float(), norm.clamp_min(1)  # as GradScaler does
        self.optimizer.step()
        value, passed = torch.stack([loss.detach(), (finite & self._weights_finite()).float()]).tolist()
        if not passed:
            raise FloatingPointError("the baseline's step was not finite")
        return value

    @torch.no_grad()
    def loss(self, batch: PatchBatch, needs_mask: bool) -> float:
        return self._forward(batch, needs_mask)[0].item()

    def _forward(self, batch: PatchBatch, needs_mask: bool) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.forward(batch, needs_mask)

    @torch.no_grad()
    def _weights_finite(self) -> Tensor:
        return nn.utils.get_total_norm(self.parameters, foreach=True).isfinite()
