"""Layers for signals that are (batch, channel, I/Q, time) tensors."""

from rffm.nn.layers.flatten import Flatten
from rffm.nn.layers.power_normalization import PowerNormalization

__all__ = ["Flatten", "PowerNormalization"]
