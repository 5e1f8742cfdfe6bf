"""The baseline that a model has to beat: linear prediction, fitted to each window's own past."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.batch import PatchBatch

TAPS = 16
RIDGE = 0.3  # in units of one patch's energy
MATRIX_RIDGE = 100  # in patches
POSITIONS_AT_ONCE = 1 << 14  # each takes a few matrices of TAPS x TAPS
EPS = 1e-6  # as in the loss


def centered(patches: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each patch less its mean, and its variance, both over its valid elements."""
    count, values = mask.sum(-1, keepdim=True).clamp_min(1), torch.where(mask, patches, 0).double()
    values = torch.where(mask, values - values.sum(-1, keepdim=True) / count, 0)
    return values, values.square().sum(-1, keepdim=True) / count


def normalized(patches: Tensor, mask: Tensor) -> Tensor:
    """Return the patches as the loss takes them for targets."""
    values, variance = centered(patches, mask)
    return (values / (variance + EPS).sqrt()).float()


def extrapolate(patches: Tensor) -> Tensor:
    """Return (B, N, 2P): at i, the patch that follows under an autoregressive model of patches 0 to i."""
    samples = torch.view_as_complex(patches.double().unflatten(-1, (-1, 2)).contiguous())
    _, length, size = samples.shape
    rows = F.pad(samples.flatten(1), (TAPS, 0)).unfold(1, TAPS + 1, 1).unflatten(1, (length, size))  # taps, then target
    gram = (rows.mH @ rows).cumsum_(1)
    inputs, diagonal = gram[..., :TAPS, :TAPS], gram.diagonal(dim1=-2, dim2=-1)
    seen = torch.arange(1, length + 1, device=patches.device)[:, None]
    diagonal += RIDGE * diagonal.real.mean(-1, keepdim=True) / seen + EPS
    taps = torch.cholesky_solve(gram[..., :TAPS, TAPS:], torch.linalg.cholesky_ex(inputs).L)[..., 0]
    ahead = F.pad(rows[:, :, -1, 1:], (0, size))
    for i in range(size):
        ahead[..., TAPS + i] = (ahead[..., i : TAPS + i] * taps).sum(-1)
    return torch.view_as_real(ahead[..., TAPS:]).flatten(-2).nan_to_num().clamp(-1e6, 1e6)  # a fit may be unstable


def _features(batch: PatchBatch) -> Tensor:
    """Return (B, N - 1, 2P, 2): the extrapolated patch on the targets' scale, and the patch before it."""
    features = []
    for part in batch.split(POSITIONS_AT_ONCE):
        ahead, ahead_variance = centered(extrapolate(part.valid_patches), torch.ones_like(part.element_mask))
        last, last_variance = centered(part.patches, part.element_mask)
        variance = torch.maximum(ahead_variance, last_variance)
        features.append(torch.stack([ahead / (variance + EPS).sqrt(), last / (last_variance + EPS).sqrt()], -1))
    return torch.cat(features)[:, :-1]


def fit_predictor(batch: PatchBatch, targets: Tensor, counted: Tensor) -> Callable[[PatchBatch], Tensor]:
    """Return a predictor of a batch's targets, fitted by least squares in two stages.

    Gains say how far to trust each feature at its own element: less, the further ahead that lies. A matrix then takes
    what is left from all elements near the patch's edge, which averages out the noise on a slow signal.
    """
    features, wanted = _features(batch), normalized(targets, counted).double()
    gram = torch.einsum("bne,bnef,bneg->efg", counted.double(), features, features) + torch.eye(2, device=wanted.device)
    gains = torch.linalg.solve(gram, torch.einsum("bnef,bne->ef", features, wanted))

    complete = counted.all(-1)
    inputs, left = _near(features)[complete], (wanted - (features * gains).sum(-1))[complete]
    ridge = MATRIX_RIDGE * torch.eye(inputs.shape[1], device=wanted.device)
    matrix = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ left)

    def predict(other: PatchBatch) -> Tensor:
        features = _features(other)
        return ((features * gains).sum(-1) + _near(features) @ matrix).float()

    return predict


def _near(features: Tensor) -> Tensor:
    """Return the first samples of the extrapolated patch, and the last of the patch before it."""
    return torch.cat([features[..., : 2 * TAPS, 0], features[..., -2 * TAPS :, 1]], -1)
