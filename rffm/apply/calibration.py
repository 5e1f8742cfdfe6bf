"""What makes a classifier's confidences mean what they say, and lets it call a signal unknown.

A transmission is judged by the mean of its windows' outputs. It is unknown if its embedding is further from its class's
mean, by the Mahalanobis distance, than nearly all those of held-out recordings were.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import stdtrit
from torch import Tensor

SHRINKAGE = 0.01  # of the mean variance, added to the covariance's diagonal
SHARED_VARIANCE = 0.1  # that the windows of a transmission have in common, which no mean over them removes
TYPICAL_WINDOWS = 16  # of a transmission: what differs between transmissions weighs so much more than within one
LEAST_SPREAD = 0.1
UNSEEN_DISTANCE = 1.5  # that of new recordings over that of the training ones, typically
TEMPERATURES = torch.logspace(-1.5, 1, 200, dtype=torch.float64)


class Views(NamedTuple):
    """The outputs for some windows, each of which belongs to one view of a transmission or clip."""

    logits: Tensor  # (N, classes)
    embeddings: Tensor  # (N, D)
    groups: Tensor  # (N,): a number from 0 for each view
    labels: Tensor  # (N,)

    def pooled(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each view's mean logits, mean embedding, number of windows and label."""
        means = (pool(x.double(), self.groups) for x in (self.logits, self.embeddings, self.labels[:, None]))
        logits, embeddings, labels = means
        return logits, embeddings, self.groups.bincount(), labels[:, 0].round().long()


class Calibration(NamedTuple):
    whitening: Tensor  # (D, D): it evens out the directions in which a class varies
    means: Tensor  # (classes, D), whitened
    scales: Tensor  # (classes,): how far each one's windows lie from its mean, since some classes vary more
    center: Tensor  # the mean of the held-out log distances
    spread: Tensor  # their standard deviation
    units: Tensor  # how many independent recordings or clips gave those
    temperature: Tensor  # that the logits are divided by

    def distances(self, embeddings: Tensor, classes: Tensor, counts: Tensor) -> Tensor:
        """Return the distance from its class of each mean of `counts` embeddings, on one scale for all counts."""
        offsets = embeddings.to(self.whitening.dtype) @ self.whitening - self.means[classes]
        return offsets.norm(dim=1) / self.scales[classes] / (SHARED_VARIANCE + 1 / counts).sqrt()

    def threshold(self, reject: float) -> float:
        """Return the distance that a fraction `reject` of known transmissions exceed: a prediction interval."""
        if not reject:
            return math.inf
        units = float(self.units)
        deviations = stdtrit(max(units - 1, 4), 1 - reject) * math.sqrt(1 + 1 / units)
        return math.exp(float(self.center) + deviations * float(self.spread))

    def described(self, reject: float) -> dict[str, object]:
        """Return what another runtime needs, beside the whitened embeddings, as plain values."""
        return {
            "temperature": float(self.temperature),
            "class_means": self.means.tolist(),
            "class_scales": self.scales.tolist(),
            "shared_variance": SHARED_VARIANCE,
            "unknown_threshold": min(self.threshold(reject), 1e30),
        }


def pool(values: Tensor, groups: Tensor, count: int = 0) -> Tensor:
    """Return the mean of the rows in each of at least `count` groups, which are numbered from 0."""
    counts = groups.bincount(minlength=count).clamp_min(1)
    return values.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts[:, None]


def calibrate(known: Views, held_out: Views, units: int, seen: bool) -> Calibration:
    """Fit each class's embeddings to the `known` windows, and the threshold and temperature to the held-out ones.

    With `seen`, nothing could be held out, and those are training windows too.
    """
    means = pool(embeddings := known.embeddings.double(), known.labels, known.logits.shape[1])
    residuals = embeddings - means[known.labels]
    pooled = pool(residuals, known.groups)
    covariance = residuals.T @ residuals / len(residuals) + TYPICAL_WINDOWS * pooled.T @ pooled / len(pooled)
    ridge = SHRINKAGE * covariance.diagonal().mean() + 1e-8 * embeddings.square().mean() + 1e-30
    variances, axes = torch.linalg.eigh(covariance)
    whitening = axes / (variances.clamp_min(0) + ridge).sqrt()
    scales = pool((residuals @ whitening).square().sum(1, keepdim=True), known.labels, len(means))[:, 0].sqrt()
    fitted = Calibration(whitening, means @ whitening, scales.clamp_min(scales.mean() / 3 + 1e-6), *torch.ones(4))

    logits, embeddings, counts, labels = held_out.pooled()
    logs = fitted.distances(embeddings, logits.argmax(1), counts).clamp_min(1e-6).log()
    spread = (1.48 * (logs - logs.median()).abs().median()).clamp_min(LEAST_SPREAD)  # robust to outliers
    logs = logs[logs <= logs.median() + 5 * spread]  # another transmitter may have strayed into a capture
    # Platt's targets: however few the errors, a few recordings cannot show that there will be none.
    classes = logits.shape[1]
    smoothing = classes / (classes - 1) / (units + 2)
    losses = [F.cross_entropy(logits / x, labels, label_smoothing=min(smoothing, 0.5)) for x in TEMPERATURES]
    fitted = fitted._replace(
        center=logs.mean() + seen * math.log(UNSEEN_DISTANCE),
        spread=logs.std(correction=0).clamp_min(LEAST_SPREAD),
        units=torch.tensor(units),
        temperature=TEMPERATURES[int(np.argmin(losses))],
    )
    return Calibration(*(x.float() for x in fitted))
