"""Random numbers without a generator: number n of a row is a hash of the row's key and n.

A torch generator fills a batch in one sequence, so a row would depend on the rows before it, and on the device.
"""

import enum
import math

import torch
from torch import Tensor

from rffm.errors import RffmError
from rffm.signals.planes import phasor

# SplitMix64's constants, as int64. Its products are meant to wrap around.
_STEP, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_INVERSE_STEP = pow(_STEP, -1, 2**64) - 2**64
_STREAM_LENGTH = 2**40


class Stream(enum.IntEnum):
    """Each use has its own numbers, so that turning one impairment on changes nothing else."""

    GENERATE = enum.auto()
    IMPAIR = enum.auto()
    SETTINGS = enum.auto()
    SYMBOLS = enum.auto()
    DIRECTION = enum.auto()
    BURST = enum.auto()
    CHANNEL = enum.auto()
    PATHS = enum.auto()
    PHASE_NOISE = enum.auto()
    NOISE = enum.auto()
    PULSES = enum.auto()


def _mix_(state: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, None)):
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask undoes the sign's extension
        if factor:
            state *= factor
    return state


def check_seeds(seeds: Tensor) -> None:
    if not isinstance(seeds, Tensor) or seeds.dtype != torch.int64 or seeds.ndim != 1:
        raise RffmError("seeds must be an int64 tensor with one seed a row, such as torch.arange(32)")


def keys_of(seeds: Tensor, use: Stream) -> Tensor:
    """Return the rows' keys, (B, 1). Each use has its own, so a generated row may be impaired under the same seed."""
    return words(_mix_(seeds[:, None].clone()), use, 1)


def words(keys: Tensor, stream: Stream, count: int) -> Tensor:
    """Return (B, count) random int64. A longer draw starts with the shorter one."""
    # This is keys + n * _STEP. Inductor would fold that product into index arithmetic, which does not wrap around.
    first = keys * _INVERSE_STEP + int(stream) * _STREAM_LENGTH
    return _mix_((first + torch.arange(count, device=keys.device)).mul_(_STEP))


def octets(keys: Tensor, stream: Stream, count: int) -> Tensor:
    """Return (B, count) int64, from 0 to 255."""
    return words(keys, stream, math.ceil(count / 8)).view(torch.uint8)[:, :count].long()


def uniform(keys: Tensor, stream: Stream, count: int) -> Tensor:
    """Return (B, count) float32 in [0, 1)."""
    return _fraction(words(keys, stream, count))


def normal(keys: Tensor, stream: Stream, count: int) -> Tensor:
    """Return Gaussian noise of unit power as (2, B, count) planes, by Box and Muller's method."""
    bits = words(keys, stream, count)
    return phasor(_fraction(bits)).mul_((1 - _fraction(bits >> 32)).log_().neg_().sqrt_())


def between(ends: tuple[float, float], fraction: Tensor) -> Tensor:
    return ends[0] + (ends[1] - ends[0]) * fraction


def _fraction(bits: Tensor) -> Tensor:
    return bits.int().bitwise_and_(2**24 - 1).float().mul_(2**-24)  # more bits could round up to 1
