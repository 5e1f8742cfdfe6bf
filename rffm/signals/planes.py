"""The arithmetic that waveforms and channel share: rotation, energy, and pulse shaping, which also resamples.

"Planes" are a complex (B, S) batch as (2, B, S) float32: I, then Q. Torch's complex multiplication rounds one way in a
vector and another in a loop's tail, so with it a row's last bits would depend on the row's place in the batch. The
compiler generates no code for complex dtypes either.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from rffm.transfers import upload

CPU_CHUNK = 2**17  # samples; the temporaries of a larger piece fall out of the cache
GPU_CHUNK = 2**24  # only bounds their memory

TAPS = 16  # the values that a pulse spans
LEAD = TAPS // 2 - 1  # the value that position 0 is centred on
DEGREE = 5
ALIGNMENT = 16  # floats
ROLL_OFFS = (0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
GAUSSIAN_BT = 0.35
KAISER_BETA = 6.0

# Pulses are named by their place in the table. Those before SINC are the root raised cosines of ROLL_OFFS.
SINC, RAMP, GAUSSIAN_RAMP = range(len(ROLL_OFFS), len(ROLL_OFFS) + 3)


def rows_at_once(samples: int, device: torch.device) -> int:
    """Return how many rows to work on together. Compiled code keeps its temporaries in registers."""
    return max(1, (CPU_CHUNK if device.type == "cpu" and not torch.compiler.is_compiling() else GPU_CHUNK) // samples)


def planes_of(signal: Tensor) -> Tensor:
    return torch.stack([signal.real, signal.imag])


def pair(i: Tensor, q: Tensor) -> Tensor:
    """Stack two tensors as planes. Inductor fuses a `where` into its consumer, and writes a `stack` to memory."""
    if torch.compiler.is_compiling():
        return torch.where(torch.arange(2, device=i.device).view(2, *[1] * i.dim()) == 0, i, q)
    return torch.stack([i, q])


def phasor(cycles: Tensor) -> Tensor:
    """Return exp(2 pi j cycles) as planes. Whole cycles go first, so a float64 phase keeps its precision."""
    angle = cycles.frac().float().mul_(2 * math.pi)
    if torch.compiler.is_compiling():
        return pair(angle.cos(), angle.sin())
    planes = angle.new_empty(2, *angle.shape)
    torch.cos(angle, out=planes[0])
    torch.sin(angle, out=planes[1])
    return planes


def turned(planes: Tensor, cycles: Tensor) -> Tensor:
    cos, sin = phasor(cycles)
    if torch.compiler.is_compiling():
        return pair(planes[0] * cos - planes[1] * sin, planes[1] * cos + planes[0] * sin)
    product = planes * cos
    product[0].sub_(planes[1] * sin)
    product[1].add_(planes[0] * sin)
    return product


def energy(planes: Tensor) -> Tensor:
    """Return the sum of each row's squares, (B, 1). The sum is in float64, so that its order does not show."""
    i, q = planes.square()
    return (i + q).sum(1, keepdim=True, dtype=torch.float64).float()


def _root_raised_cosine(time: Tensor, roll_off: float) -> Tensor:
    """In a form without the usual one's 0 / 0."""
    flank = roll_off * time
    early, late = (torch.sinc(flank + side) * (math.pi * (time + side)).cos() for side in (-0.25, 0.25))
    return (1 - roll_off) * torch.sinc((1 - roll_off) * time) + roll_off * (early + late)


def _windowed_sinc(time: Tensor) -> Tensor:
    window = torch.i0(KAISER_BETA * (1 - (2 * time / TAPS) ** 2).sqrt())
    return torch.sinc(time) * window / torch.i0(time.new_tensor(KAISER_BETA))


def _gaussian_ramp(time: Tensor) -> Tensor:
    """A triangle through a Gaussian filter. A triangle is the second difference of |t| / 2."""
    width = math.sqrt(2 * math.log(2)) / (2 * math.pi * GAUSSIAN_BT)
    corners = torch.stack([time - 1, time, time + 1]) / width
    rounded = width / 2 * (corners * corners.erf() + (-(corners**2)).exp() / math.sqrt(math.pi))
    return rounded[0] - 2 * rounded[1] + rounded[2]


def _fit() -> Tensor:
    """Return the pulses' polynomials, (pulses, DEGREE + 1, TAPS), highest power first, fitted at Chebyshev's nodes."""
    nodes = torch.linspace(0, math.pi, 64, dtype=torch.float64).cos() / 2
    time = (nodes[:, None] + 0.5 + LEAD - torch.arange(TAPS)).clamp(-TAPS / 2, TAPS / 2)
    pulses = [_root_raised_cosine(time, roll_off) for roll_off in ROLL_OFFS]
    pulses += [_windowed_sinc(time), (1 - time.abs()).clamp_min(0), _gaussian_ramp(time)]
    return (torch.linalg.pinv(torch.vander(nodes, DEGREE + 1)) @ torch.stack(pulses)).float()


with ThreadPoolExecutor(1) as _thread:  # an import must not start this thread's OpenMP pool, or a later fork would hang
    _POLYNOMIALS = _thread.submit(_fit).result().tolist()  # numbers, which the compiler takes as a constant


@functools.cache
def _polynomials(device: torch.device) -> Tensor:
    return upload(torch.tensor(_POLYNOMIALS, dtype=torch.float32), device)


def shape(values: Tensor, position: Tensor, pulse: Tensor | int) -> Tensor:
    """Return the sum of (C, B, K) real values, each times a pulse centred on it, as (C, B, S).

    `position` is float64, (B, S) or (C, B, S), from 0 to under K - TAPS + 1. `pulse` is one for all rows, or one for
    each. Between two values a pulse is close to a polynomial (Farrow's structure), so rate and timing are free.
    """
    planes, rows, count = values.shape
    interval, offset = position.long().expand(planes, -1, -1), position.frac().float().sub_(0.5)
    if torch.compiler.is_compiling():  # one fused kernel, which evaluates each tap's polynomial in registers
        weights = values.new_tensor(_POLYNOMIALS)[pulse].expand(rows, -1, -1)
        taps = interval[..., None] + torch.arange(TAPS, device=values.device)
        pulses = functools.reduce(lambda total, term: total * offset[..., None] + term, weights[:, :, None].unbind(1))
        return (values.gather(2, taps.flatten(2)).view_as(taps) * pulses).sum(-1)

    # Eagerly, one GEMM at the rate of the values sums the taps' coefficients. BLAS rounds differently in an unaligned
    # matrix and in a lone one, which would tie a row's last bits to its batch.
    spare, batch = -(count - TAPS + 1) % ALIGNMENT, max(2, planes * rows)
    windows = F.pad(values.flatten(0, 1), (0, spare)).unfold(1, count + spare - TAPS + 1, 1)  # (C * B, TAPS, intervals)
    weights = _polynomials(values.device)[pulse].expand(planes, rows, -1, -1).flatten(0, 1)
    with torch.autocast(values.device.type, enabled=False):
        terms = weights.expand(batch, -1, -1).contiguous() @ windows.expand(batch, -1, -1).contiguous()
    highest, *lower = terms[: planes * rows].unflatten(0, (planes, rows)).unbind(2)
    total = highest.gather(2, interval)
    for term in lower:
        total.mul_(offset).add_(term.gather(2, interval))
    return total
