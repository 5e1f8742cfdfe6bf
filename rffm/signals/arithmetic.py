"""Steps that the waveforms and the channel share.

"Planes" are a complex (B, S) batch as (2, B, S) float32: I, then Q. Torch's complex product rounds one way in a vector
and another in a loop's tail, so with it a row's last bits would depend on the row's place in the batch.
"""

import math

import torch
from torch import Tensor

CPU_CHUNK = 2**17  # samples; the temporaries of a larger piece fall out of the cache
GPU_CHUNK = 2**24  # only bounds their memory


def rows_at_once(samples: int, device: torch.device) -> int:
    return max(1, (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) // samples)


def planes_of(signal: Tensor) -> Tensor:
    return torch.stack([signal.real, signal.imag])


def phasor(cycles: Tensor) -> Tensor:
    """Planes. Whole cycles go first, so that a float64 phase of any size keeps its precision."""
    angle = cycles.frac().float().mul_(2 * math.pi)
    planes = angle.new_empty(2, *angle.shape)
    torch.cos(angle, out=planes[0])
    torch.sin(angle, out=planes[1])
    return planes


def turned(planes: Tensor, cycles: Tensor) -> Tensor:
    cos, sin = phasor(cycles)
    product = planes * cos
    product[0].sub_(planes[1] * sin)
    product[1].add_(planes[0] * sin)
    return product


def energy(planes: Tensor) -> Tensor:
    """(B, 1). The sum is in float64, so that its order does not show."""
    i, q = planes.square()
    return (i + q).sum(1, keepdim=True, dtype=torch.float64).float()
