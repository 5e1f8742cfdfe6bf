"""Measures of signals that are (batch, channel, I/Q, time) tensors."""

from rffm.nn.F.energy import energy
from rffm.nn.F.evm import evm
from rffm.nn.F.psd import psd

__all__ = ["energy", "evm", "psd"]
