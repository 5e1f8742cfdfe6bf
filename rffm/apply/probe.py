"""A classifier's head in closed form: shrunk linear discriminant analysis on the embeddings of augmented windows."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.apply.calibration import pool
from rffm.apply.classifier import Classifier
from rffm.apply.recipe import BalancedBatches
from rffm.nn.model.base import Model, infer
from rffm.objectives.downstream import DownstreamTask

SAMPLES = 1 << 22  # in all the windows that are embedded, unless the classes need more
FEWEST_EACH, MOST_COPIES = 32, 32  # windows of a class; augmented copies of a window
SHRINKAGE = 0.05  # of the mean variance, at one window a class. It falls with their number
SCALES = torch.logspace(-4, 1, 100).tolist()


@torch.no_grad()
def fit_head(classifier: Classifier, task: DownstreamTask, batches: BalancedBatches) -> None:
    """Set the BatchNorm and the linear layer that follow a pretrained backbone."""
    assert isinstance(classifier.front, Model)
    windows, classes = len(batches.data), classifier.n_classes
    count = max(FEWEST_EACH * classes, min(SAMPLES // classifier.input_samples, MOST_COPIES * windows))
    drawn = batches.over(range(math.ceil(count / batches.config.data.batch_size)), classifier.device, slice(None))
    labels, embeddings = zip(*infer(classifier.front, ((x.targets, task.augmented(x)) for x in drawn)), strict=True)
    x, y = torch.cat(embeddings).double(), torch.cat(labels).cpu()
    weight, bias = discriminant(x, y, classes, SHRINKAGE * classes / windows)

    # New windows lie further apart than copies do, so the logits are scaled down to where training would leave them.
    logits, smoothing = x @ weight.T + bias, max(task.config.train.label_smoothing, 0.01)
    scale = min(SCALES, key=lambda scale: float(F.cross_entropy(scale * logits, y, label_smoothing=smoothing)))
    norm, linear = list[Any](classifier.head.children())
    norm.running_mean.copy_(x.mean(0))
    norm.running_var.copy_(x.var(0))
    linear.weight.copy_(scale * weight * (x.var(0) + norm.eps).sqrt())
    linear.bias.copy_(scale * (bias + weight @ x.mean(0)))


def discriminant(x: Tensor, y: Tensor, classes: int, shrinkage: float) -> tuple[Tensor, Tensor]:
    """Return the weights and biases for Gaussian classes that share a covariance, shrunk towards the identity."""
    means = pool(x - x.mean(0), y, classes)
    covariance = (x - x.mean(0) - means[y]).T.cov()
    ridge = shrinkage * covariance.diagonal().mean() + 1e-8 * x.square().mean() + 1e-30
    weight = torch.linalg.solve(covariance + ridge * torch.eye(len(covariance)), means.T).T
    return weight, -(weight * (means / 2 + x.mean(0))).sum(1)
