"""The contract between a model and an objective."""

from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rffm.batch import PREFIX_LENGTH, PatchBatch, as_tensor, prepare_batch
from rffm.config import Config
from rffm.errors import RffmError
from rffm.transfers import upload


class ModelOutput(NamedTuple):
    hidden_states: Tensor  # (B, 3 + N, D), zero at invalid positions
    prefix_length: int  # the metadata positions, before the first patch
    mask: Tensor  # (B, 3 + N), True at valid positions


class CausalPatchModel(nn.Module):
    """Reads [sample rate] [center frequency] [bandwidth] [patch 0] ... [patch N-1].

    State i depends only on the valid positions up to i. A subclass implements `tokens` and `contextualize`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.width = config.model.width
        self.patch_size = config.model.patch_size
        self.max_positions = config.model.max_positions
        self.remove_carrier, self.remove_dc = config.data.remove_carrier, config.data.remove_dc
        self.backend = config.backend

    def prepare(
        self, samples: Tensor | ArrayLike, lengths: ArrayLike | None = None, metadata: ArrayLike | None = None
    ) -> PatchBatch:
        """Return `prepare_batch` of the samples, with this model's training settings and on its device."""
        samples = upload(as_tensor(samples), next(self.parameters()).device)
        settings = self.remove_carrier, self.backend, self.remove_dc
        return prepare_batch(samples, self.patch_size, lengths, metadata, *settings)

    def tokens(self, metadata: Tensor, patches: Tensor) -> Tensor:
        """(B, 3) log-scaled metadata and (B, N, 2P) patches, both zero where masked, to (B, 3 + N, D)."""
        raise NotImplementedError

    def contextualize(self, tokens: Tensor, mask: Tensor, capacity: int) -> Tensor:
        """Return hidden states, zero where `mask` is false. `capacity` is the batch's token-count bucket."""
        raise NotImplementedError

    def patch_states(self, patches: Tensor) -> Tensor:
        """Return the hidden states (B, N, D) of (B, N, 2P) patches that are all valid, with the metadata masked."""
        windows, count, _ = patches.shape
        tokens = self.tokens(patches.new_zeros(windows, PREFIX_LENGTH), patches)
        mask = (torch.arange(tokens.shape[1], device=patches.device) >= PREFIX_LENGTH).expand(tokens.shape[:2])
        return self.contextualize(tokens, mask, windows * count)[:, PREFIX_LENGTH:]

    def embed(self, batch: PatchBatch) -> Tensor:
        """(B, 3 + N, D): the tokens that enter the backbone."""
        _, patches, elements = batch.patches.shape
        weight = next(self.parameters())
        if elements != 2 * self.patch_size:
            found = f"the batch's patches have {elements // 2} samples"
            raise RffmError(f"model.patch_size is {self.patch_size}, and {found}")
        if self.max_positions and PREFIX_LENGTH + patches > self.max_positions:
            raise RffmError(f"model.max_positions is {self.max_positions}, and the batch has {PREFIX_LENGTH + patches}")
        if batch.patches.device != weight.device:
            raise RffmError(f"the model is on {weight.device}, and the batch is on {batch.patches.device}")
        return self.tokens(log_scale(batch.valid_metadata).to(weight.dtype), batch.valid_patches.to(weight.dtype))

    def forward(self, batch: PatchBatch) -> ModelOutput:
        mask = batch.token_mask
        return ModelOutput(self.contextualize(self.embed(batch), mask, batch.capacity), PREFIX_LENGTH, mask)


def causal_mask(mask: Tensor) -> Tensor:
    """(B, L) to (B, 1, L, L), True where a query sees a key: the valid ones before it, and itself.

    Even an invalid position sees itself. With nothing to attend to it could be NaN, which spreads.
    """
    key = torch.arange(mask.shape[1], device=mask.device)
    return ((mask[:, None] & (key < key[:, None])) | (key == key[:, None]))[:, None]


def pooled(states: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return embeddings, (B, 2D): the mean and the standard deviation of (B, N, D) states over the valid patches."""

    def average(x: Tensor) -> Tensor:
        return x.mean(1) if mask is None else (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)

    mean = average(states)
    return torch.cat([mean, (average((states - mean[:, None]).square()) + 1e-6).sqrt()], dim=1)


def log_scale(hertz: Tensor) -> Tensor:
    """Return Hz on a log scale: 1 kHz is -1, 1 MHz is 0 and 1 GHz is 1. Zero and negative values are valid."""
    return (hertz.sign() * (1 + hertz.double().abs()).log10() - 6) / 3
