"""The front of a classifier: windows, (B, 1, 2, T), to normalized samples or to a pretrained model's embeddings."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rffm.batch import PREFIX_LENGTH
from rffm.errors import ConfigError
from rffm.models import CausalPatchModel
from rffm.models.base import pooled
from rffm.models.qwen3 import EPS, Qwen3CausalIQ
from rffm.nn.model import Model
from rffm_kernels import dc_offset, prepare_patches
from rffm_kernels.ops.inference import embed, is_cpp_inference
from rffm_kernels.torch_internals import is_stock, member

DC_BLOCKS = 8  # their means show how far a window's mean strays by chance
SHORT = 256  # samples. In fewer, a signal at 0 Hz often has a large mean by chance
OFF_CENTER, PAST_SIDEBAND = 0.03, 0.1  # cycles a sample


def _patches(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return (B, N, 2 x size) patches, with zeros to fill out the last, and the windows' lengths."""
    batch, samples = x.shape[0], x.shape[-1]
    padded = F.pad(x[:, 0], (0, -samples % size)) if samples % size else x[:, 0]
    patches = torch.stack(padded.unbind(1), -1).reshape(batch, padded.shape[-1] // size, 2 * size)
    return patches, x.new_full((batch,), samples, dtype=torch.int64)


def without_dc(x: Tensor, backend: str = "auto") -> Tensor:
    """Return the examples less each one's DC offset, as estimated from all of it."""
    return x - dc_offset(*_patches(x, -(-x.shape[-1] // DC_BLOCKS)), backend)[:, None, :, None]


def patches_of(x: Tensor, patch_size: int, remove_carrier: bool, remove_dc: bool, backend: str) -> Tensor:
    """Return (B, N, 2P) patches, as in pretraining but for the DC offset, whose estimate need not be causal here."""
    x = without_dc(x, backend) if remove_dc else x
    return prepare_patches(*_patches(x, patch_size), remove_carrier, backend=backend)


class Preparation(nn.Module):
    """Scales each example to unit power, and if asked removes its DC offset and its mean frequency."""

    def __init__(self, remove_carrier: bool, remove_dc: bool = False, backend: str = "auto") -> None:
        super().__init__()
        self.remove_carrier, self.remove_dc, self.backend = remove_carrier, remove_dc, backend

    def forward(self, x: Tensor) -> Tensor:
        whole = patches_of(x, x.shape[-1], self.remove_carrier, self.remove_dc, self.backend)
        return whole.unflatten(-1, (-1, 2)).transpose(2, 3).contiguous().to(x.dtype)


def means_are_signal(x: Tensor, labels: Tensor) -> bool:
    """Whether these labelled examples are tuned to 0 Hz, as RadioML's are, and their means are part of the signal.

    One window cannot tell a faintly modulated carrier at 0 Hz from silence with a DC offset, but a data set can. It is
    tuned if most classes do not lie clearly elsewhere. A class has a carrier if many of its windows have a strong mean.
    """
    samples, classes = torch.complex(*x[:, 0].double().unbind(1)), labels == labels.unique()[:, None]
    rest, mean = samples - samples.mean(1, keepdim=True), samples.mean(1).abs()
    variance, lagged = rest.abs().square().mean(1), (rest[:, 1:] * rest[:, :-1].conj()).mean(1)
    strong = 8 * (classes & (3 * mean.square() > variance)).sum(1) > classes.sum(1)
    # A receiver gives every class the same mean. Where they differ, power near 0 Hz may be a carrier's one sideband.
    levels = (classes * mean).sum(1) / classes.sum(1)
    nearest = OFF_CENTER if 3 * levels.min() > levels.max() else PAST_SIDEBAND
    away = lagged.abs() * (lagged.angle().abs() > math.tau * nearest)  # roughly the power that lies further off
    elsewhere = (classes * away).sum(1) > 0.3 * (classes * variance).sum(1)
    return bool((strong.any() or x.shape[-1] < SHORT) and 2 * elsewhere.sum() < len(classes))


class Patches(nn.Module):
    """(B, 1, 2, T) examples to the (B, N, 2P) patches that a model takes."""

    def forward(self, x: Tensor, model: CausalPatchModel) -> Tensor:
        patches = patches_of(x, model.patch_size, model.remove_carrier, model.remove_dc, model.backend)
        return patches.to(next(model.parameters()).dtype)


class Embedder(Model):
    """(B, 1, 2, T) to (B, 2D): the mean and the standard deviation of the hidden states over a window's patches.

    It gives the model no metadata, so an embedding depends on the samples alone.
    """

    precision = "auto"

    def __init__(self, model: CausalPatchModel, input_samples: int) -> None:
        super().__init__(input_samples, 2 * model.width)
        if model.max_positions and input_samples > (most := (model.max_positions - PREFIX_LENGTH) * model.patch_size):
            raise ConfigError(f"this model takes windows of at most {most:,} samples, not {input_samples:,}")
        self.model, self.patches = model, Patches()

    def forward(self, x: Tensor) -> Tensor:
        x, model = self._expect_examples(x), member(self, "model")
        one_call = isinstance(model, Qwen3CausalIQ) and is_cpp_inference(x, model.backend)
        if one_call and (weights := model.stock_weights()):
            settings = model.patch_size, model.remove_carrier, DC_BLOCKS * model.remove_dc, EPS
            if is_stock(member(self, "patches"), Patches) and (embeddings := embed(x, weights, *settings)) is not None:
                return embeddings
        patches = self.patches(x, model=model)
        return pooled(model.patch_states(patches).to(patches.dtype))
