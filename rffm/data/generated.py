"""Generated signals as a Dataset."""

from collections.abc import Sequence

import numpy as np
import torch

from rffm.config.impairments import CHANNEL, Impairments
from rffm.data.columns import MODULATION, SNR
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.errors import ArgumentError, check_count
from rffm.signals import RADIOML_2016
from rffm.signals.labelled import Recipe


def generate_dataset(
    classes: str | Sequence[str] = RADIOML_2016,
    snrs: Sequence[float] = (0, 10, 20),
    count: int = 100,
    length: int = 1024,
    seed: int = 0,
    channel: Impairments = CHANNEL,
) -> tuple[Dataset, Encoder]:
    """`count` examples of each class at each SNR, in memory. They are those that `rffm synth` writes."""
    check_count("count", count)
    check_count("length", length)
    if seed is None:  # elsewhere that asks for fresh draws, and two such sets would be the same
        raise ArgumentError("seed must be a whole number, and sets share no example only if theirs differ")
    recipe = Recipe([classes] if isinstance(classes, str) else classes, np.ravel(snrs).tolist(), length, seed, channel)
    if not recipe.pairs:
        raise ArgumentError("give one or more SNRs")
    x = np.empty((len(recipe.pairs), count, 2, length), np.float32)
    for block, (name, snr) in zip(x, recipe.pairs, strict=True):
        samples = np.concatenate([*recipe.examples(name, snr, torch.arange(count))])
        block[:, 0], block[:, 1] = samples.real, samples.imag
    names, levels = (np.repeat(values, count) for values in zip(*recipe.pairs, strict=True))
    data = Dataset.from_numpy(x.reshape(-1, 2, length), **{MODULATION: names, SNR: levels})
    return data, Encoder(recipe.names, MODULATION)
