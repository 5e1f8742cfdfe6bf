"""From stored samples to a model's patches in one launch. reference/prepare.py explains the formulas.

A program walks through one window, a tile of patches at a time, and carries the running sums. They are float64 in
registers only, since the squares of a real file's samples may not fit float32. Rotation is by powers of a unit phasor,
so it needs no trigonometry.
"""

import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.reference.prepare import RUNNING_F, WINDOW_F
from rffm_kernels.triton.formulas import row_sums

TILE = 1024  # samples: as int8, 16 bytes for each thread of four warps


@triton.jit
def _elements(patch, start, count, length, P: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile's offsets in its window, which of them exist, and which of those are valid."""
    column = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
    at, inside = patch.to(tl.int64) * (2 * P) + column, (patch < count) & (column < 2 * P)
    return at, inside, inside & (at < 2 * length)


@triton.jit
def _samples(pointers, inside, valid, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    x = tl.where(valid, tl.load(pointers, inside, other=0).to(tl.float32), 0.0)
    i, q = tl.split(tl.reshape(x, (ROWS, COLUMNS, 2)))
    return i, q


@triton.jit
def _delayed(x, last, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The sample before each, and the tile's last. Only the first `columns` exist. A shifted load is unaligned."""
    flat, at = tl.reshape(x, (ROWS * COLUMNS,)), tl.arange(0, ROWS * COLUMNS)
    before = tl.gather(flat, tl.maximum(tl.where(at % COLUMNS == 0, at - COLUMNS + columns, at) - 1, 0), 0)
    before = tl.reshape(tl.where(at == 0, last, before), (ROWS, COLUMNS)).to(tl.float64)
    return before, tl.sum(tl.where(at == (ROWS - 1) * COLUMNS + columns - 1, flat, 0.0))


@triton.jit
def _last(x, ROWS: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, ROWS)[:, None] == ROWS - 1, x, 0.0), 0, keep_dims=True)


@triton.jit
def _flat(x):
    """(ROWS, 1) to (ROWS,): Triton 3.6 fails to compile a scan over a column."""
    return tl.sum(x, 1)


@triton.jit
def _running(x, before, ROWS: tl.constexpr):
    """The sums of patches 0 to i, from each patch's own and those of the tile before."""
    return _last(before, ROWS) + tl.cumsum(_flat(x), 0)[:, None]


@triton.jit
def _times(a, b, c, d):
    return a * c - b * d, a * d + b * c


@triton.jit
def _turned(i, q, re, im, exponent, BITS: tl.constexpr):
    """(i + jq)(re + j im)^exponent, by repeated squaring."""
    for bit in tl.static_range(BITS):
        next_i, next_q = _times(i, q, re.to(i.dtype), im.to(i.dtype))
        take = (exponent >> bit) & 1 == 1
        i, q = tl.where(take, next_i, i), tl.where(take, next_q, q)
        re, im = _times(re, im, re, im)
    return i, q


@triton.jit
def _ramp(x):
    return tl.minimum(tl.maximum(x, 0.0), 1.0)


@triton.jit(do_not_specialize=["count"])
def _prepare_patches(
    patches_ptr, lengths_ptr, out_ptr, mask_ptr, dc_ptr, count,
    REMOVE_CARRIER: tl.constexpr, DC_F: tl.constexpr,
    P: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes whichever it is given of the prepared patches, their mask, and the whole window's DC offset.

    DC_F is the F statistic from which a mean is removed, or zero for never.
    """
    window = tl.program_id(0).to(tl.int64)
    base, length = window * count * (2 * P), tl.minimum(tl.load(lengths_ptr + window), count.to(tl.int64) * P)
    zero = tl.zeros((ROWS, 1), tl.float64)
    energy, lag_re, lag_im, turn_re, turn_im = zero, zero, zero, zero + 1, zero
    sum_i, sum_q, square_re, square_im, between, dc_i, dc_q = zero, zero, zero, zero, zero, zero, zero
    last_i, last_q = 0.0, 0.0

    for first in range(0, count, ROWS):
        patch = first + tl.arange(0, ROWS)[:, None]
        own_i, own_q, own_ii, own_qq, own_iq, own_re, own_im = zero, zero, zero, zero, zero, zero, zero
        for start in range(0, P, COLUMNS):  # once, unless a patch is longer than a tile
            at, inside, valid = _elements(patch, start, count, length, P, COLUMNS)
            i, q = _samples(patches_ptr + base + at, inside, valid, ROWS, COLUMNS)
            before_i, last_i = _delayed(i, last_i, tl.minimum(P - start, COLUMNS), ROWS, COLUMNS)
            before_q, last_q = _delayed(q, last_q, tl.minimum(P - start, COLUMNS), ROWS, COLUMNS)
            i, q = i.to(tl.float64), q.to(tl.float64)
            re, im = _times(before_i, before_q, i, -q)  # conjugated, so that it turns the signal back
            own_i, own_q = own_i + row_sums(i), own_q + row_sums(q)
            own_re, own_im = own_re + row_sums(re), own_im + row_sums(im)
            own_ii, own_qq, own_iq = own_ii + row_sums(i * i), own_qq + row_sums(q * q), own_iq + row_sums(i * q)

        seen = tl.maximum(tl.minimum((patch.to(tl.int64) + 1) * P, length), 1)
        n, removed = seen.to(tl.float64), zero
        energy = _running(own_ii + own_qq, energy, ROWS)
        if DC_F > 0:
            samples = tl.maximum(seen - patch.to(tl.int64) * P, 1).to(tl.float64)
            between = _running((own_i * own_i + own_q * own_q) / samples, between, ROWS)
            sum_i, sum_q = _running(own_i, sum_i, ROWS), _running(own_q, sum_q, ROWS)
            square_re, square_im = _running(own_ii - own_qq, square_re, ROWS), _running(2 * own_iq, square_im, ROWS)
            mean_i, mean_q, power = sum_i / n, sum_q / n, energy / n
            line = mean_i * mean_i + mean_q * mean_q
            varies = power - line > 1e-10 * power
            variance = tl.where(varies, power - line, 1.0)
            f = ((seen - 1) // P).to(tl.float64) * line / tl.maximum(between / n - line, variance / P)
            real = (square_re / n - mean_i * mean_i + mean_q * mean_q) / variance
            imaginary = (square_im / n - 2 * mean_i * mean_q) / variance
            noncircular = real * real + imaginary * imaginary - 6 / n
            fraction = tl.where(varies, _ramp(f / DC_F - 1) * _ramp((0.08 - noncircular) / 0.06), 0.0)
            dc_i, dc_q, removed = fraction * mean_i, fraction * mean_q, line * fraction * (2 - fraction)

        if out_ptr is not None:
            rest = energy - n * removed
            gain = tl.sqrt(n / tl.where(rest == 0, 1.0, rest))
            if REMOVE_CARRIER:
                lag_re, lag_im = _running(own_re, lag_re, ROWS), _running(own_im, lag_im, ROWS)
                step_re = lag_re - (n - 1) * removed
                size = tl.sqrt(step_re * step_re + lag_im * lag_im)
                step_re, step_im = tl.where(size > 0, step_re / size, 1.0), tl.where(size > 0, lag_im / size, 0.0)
                whole_re, whole_im = _turned(zero + 1, zero, step_re, step_im, tl.full((1, 1), P, tl.int32), BITS)
                so_far_re, so_far_im = tl.associative_scan((_flat(whole_re), _flat(whole_im)), 0, _times)
                so_far_re, so_far_im = so_far_re[:, None], so_far_im[:, None]
                turn_re, turn_im = _times(so_far_re, so_far_im, _last(turn_re, ROWS), _last(turn_im, ROWS))
                from_re, from_im = _times(turn_re, turn_im, whole_re, -whole_im)  # as each patch begins
            for start in range(0, P, COLUMNS):
                at, inside, valid = _elements(patch, start, count, length, P, COLUMNS)
                i, q = _samples(patches_ptr + base + at, inside, valid, ROWS, COLUMNS)
                i, q = ((i - dc_i) * gain).to(tl.float32), ((q - dc_q) * gain).to(tl.float32)
                if REMOVE_CARRIER:
                    i, q = _times(i, q, from_re.to(tl.float32), from_im.to(tl.float32))
                    i, q = _turned(i, q, step_re, step_im, start + 1 + tl.arange(0, COLUMNS)[None, :], BITS)
                tl.store(out_ptr + base + at, tl.where(valid, tl.reshape(tl.join(i, q), at.shape), 0.0), inside)
                if mask_ptr is not None:
                    tl.store(mask_ptr + base + at, valid, inside)

    if dc_ptr is not None:
        tl.store(dc_ptr + 2 * window + tl.arange(0, 2), tl.reshape(tl.join(_last(dc_i, ROWS), _last(dc_q, ROWS)), (2,)))


def _launch(patches: Tensor, lengths: Tensor, outputs: tuple[Tensor | None, ...], *settings: float) -> None:
    windows, count, size = *patches.shape[:2], patches.shape[2] // 2
    columns = min(TILE, triton.next_power_of_2(size))
    _prepare_patches[(windows,)](
        patches, lengths, *outputs, count, *settings, size, size.bit_length(), TILE // columns, columns
    )


def prepare_patches(
    patches: Tensor, lengths: Tensor, remove_carrier: bool, remove_dc: bool, mask: Tensor, out: Tensor
) -> None:
    _launch(patches, lengths, (out, mask if mask.numel() else None, None), remove_carrier, RUNNING_F * remove_dc)


def dc_offset(patches: Tensor, lengths: Tensor, dc: Tensor) -> None:
    _launch(patches, lengths, (None, None, dc), False, WINDOW_F)
