"""What the two fused blocks share: products that carry the residual stream and its RMSNorm.

RMSNorm(x) W^T is scale * (x W'^T), where W' is W times the norm's gain, and scale is one number for each token. So the
gain is folded into the 16-bit copy of the weights, the product's epilogue scales its rows, and the product that wrote x
has already summed its squares. Backward, the gain's gradient follows from that of W'. No pass is made for the norm.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.stream import SQUARES_WIDTH
from rffm_kernels.triton.formulas import inverse_rms, norm_gradient, row_sums
from rffm_kernels.triton.rows import read
from rffm_kernels.triton.tiles import tile_for
from rffm_kernels.variants import Tile, Variant

FOLD_BLOCK = 2048
STRIP_ROWS, STRIP_COLUMNS = tl.constexpr(256), tl.constexpr(8)  # 8 float32 columns are one 32-byte sector


@triton.jit
def my_tile(program, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The tile's first row, and its number along the row. Neighbours share their rows, which then come from L2."""
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    return (program // ACROSS).to(tl.int64) * ROWS, program % ACROSS


@triton.jit
def product(a_rows, live_rows, b_columns, live_columns, K: tl.constexpr, B_STRIDE: tl.constexpr, DEPTH: tl.constexpr):
    """From pointers to the starts of a's rows, (ROWS, 1), and of b's columns, (1, COLUMNS)."""
    total = tl.zeros((a_rows.shape[0], b_columns.shape[1]), tl.float32)
    for first in range(0, K, DEPTH):
        k = first + tl.arange(0, DEPTH)
        a_mask, b_mask = live_rows, live_columns
        if K % DEPTH:
            a_mask, b_mask = a_mask & (k[None, :] < K), b_mask & (k[:, None] < K)
        a = tl.load(a_rows + k[None, :], a_mask, other=0.0)
        b = tl.load(b_columns + k[:, None] * B_STRIDE, b_mask, other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def halves(x):
    """The left and right half of a tile. A thread holds matching columns of both, so this moves nothing."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def sum_parts(ptr, row, live, PARTS: tl.constexpr):
    total = read(ptr + row * PARTS, live)
    for part in tl.static_range(1, PARTS):
        total += read(ptr + row * PARTS + part, live)
    return total


@triton.jit
def norm_scales(squares_ptr, scales_ptr, row, live, keep, eps, D: tl.constexpr, PARTS: tl.constexpr):
    """Each row's 1 / RMS, from partial sums of squares. Where `keep` holds, it is stored for the backward pass."""
    scale = inverse_rms(sum_parts(squares_ptr, row, live, PARTS), D, eps)
    tl.store(scales_ptr + row, scale, live & keep)
    return scale


@triton.jit
def _fold(
    weights, gain_ptr, folded_ptr, last_ptr, cast_ptr,
    STARTS: tl.constexpr, LAST: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(weights)):
        inside = at < (STARTS[i + 1] - STARTS[i]) * D
        tl.store(
            folded_ptr + STARTS[i] * D + at, read(weights[i] + at, inside) * read(gain_ptr + at % D, inside), inside
        )
    tl.store(cast_ptr + at, read(last_ptr + at, at < LAST), at < LAST)


@triton.jit(do_not_specialize=["tokens"])
def _project_residual(
    a_ptr, weight_ptr, x_ptr, y_ptr, squares_ptr, tokens,
    D: tl.constexpr, K: tl.constexpr, PART: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    first_row, across = my_tile(tl.program_id(0), D, ROWS, COLUMNS)
    row, column = first_row + tl.arange(0, ROWS)[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < D)
    y = product(a_ptr + row * K, row < tokens, weight_ptr + column * K, column < D, K, 1, DEPTH)
    y = (y + read(x_ptr + row * D + column, inside)).to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + row * D + column, y, inside)
    # There is one sum for every PART columns, whatever the tile. A wider tile fills its first, and zeroes the rest.
    PARTS: tl.constexpr = (D + PART - 1) // PART
    own = tl.arange(0, COLUMNS // PART)[None, :]
    part, squares = across * (COLUMNS // PART) + own, row_sums(y.to(tl.float32) * y.to(tl.float32))
    tl.store(squares_ptr + row * PARTS + part, tl.where(own == 0, squares, 0.0), (row < tokens) & (part < PARTS))


@triton.jit
def _unfold(strip, dfolded_ptr, weights, gain_ptr, dweights_ptr, dgain_ptr, STARTS: tl.constexpr, D: tl.constexpr):
    column = strip * STRIP_COLUMNS + tl.arange(0, STRIP_COLUMNS)[None, :]
    gain, dgain = read(gain_ptr + column, column < D), tl.zeros((STRIP_ROWS, STRIP_COLUMNS), tl.float32)
    for i in tl.static_range(len(weights)):
        for first in range(0, STARTS[i + 1] - STARTS[i], STRIP_ROWS):
            row = first + tl.arange(0, STRIP_ROWS)[:, None]
            at, inside = row * D + column, (row < STARTS[i + 1] - STARTS[i]) & (column < D)
            dfolded = read(dfolded_ptr + STARTS[i] * D + at, inside)
            tl.store(dweights_ptr + STARTS[i] * D + at, dfolded * gain, inside)
            dgain += dfolded * read(weights[i] + at, inside)
    tl.store(dgain_ptr + column, tl.sum(dgain, axis=0, keep_dims=True), column < D)


@triton.jit(do_not_specialize=["tokens"])
def _project_norm_backward(
    dproduct_ptr, dots_ptr, folded_ptr, x_ptr, scales_ptr, dy_ptr, dx_ptr,
    dfolded_ptr, weights, gain_ptr, dweights_ptr, dgain_ptr, tokens,
    STARTS: tl.constexpr, D: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The first few programs unfold the weights' gradients: alone, that would leave most of the GPU idle."""
    STRIPS: tl.constexpr = (D + STRIP_COLUMNS - 1) // STRIP_COLUMNS
    K: tl.constexpr = STARTS[len(weights)]
    if tl.program_id(0) < STRIPS:
        _unfold(tl.program_id(0), dfolded_ptr, weights, gain_ptr, dweights_ptr, dgain_ptr, STARTS, D)
    else:
        first_row, across = my_tile(tl.program_id(0) - STRIPS, D, ROWS, COLUMNS)
        row, column = first_row + tl.arange(0, ROWS)[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at, live = row * D + column, row < tokens
        inside = live & (column < D)
        scaled_dunit = product(dproduct_ptr + row * K, live, folded_ptr + column, column < D, K, D, DEPTH)
        scale, dot = read(scales_ptr + row, live), sum_parts(dots_ptr, row, live, PARTS)
        dx = norm_gradient(scaled_dunit, read(x_ptr + at, inside), scale, dot, D)
        tl.store(dx_ptr + at, dx + read(dy_ptr + at, inside), inside)


def tiles_of(tile: Tile, tokens: int, columns: int) -> int:
    return triton.cdiv(tokens, tile.rows) * triton.cdiv(columns, tile.columns)


def _starts(weights: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(sum(map(len, weights[:i])) for i in range(len(weights) + 1))


def allocate_common(x: Tensor, stacked: list[Tensor], last: Tensor) -> list[Tensor]:
    """The output's squares, the norm's scales, and the weights in x's type: stacked and folded, and the last."""
    tokens, width = x.shape
    squares, scales = (
        x.new_empty(shape, dtype=torch.float32) for shape in [(tokens, -(-width // SQUARES_WIDTH)), (tokens,)]
    )
    return [squares, scales, x.new_empty(sum(weight.shape[0] for weight in stacked), width), x.new_empty(last.shape)]


def squares_of(x: Tensor, squares: Tensor | None) -> Tensor:
    """Only a block that does not follow a fused one has any work to do here."""
    if squares is not None:
        return squares
    total = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square()
    return torch.nn.functional.pad(total, (0, (x.shape[1] - 1) // SQUARES_WIDTH))


def fold(weights: tuple[Tensor, ...], gain: Tensor, last: Tensor, folded: Tensor, cast: Tensor) -> None:
    """Stack the weights that follow the norm, times its gain, in `folded`. Copy the block's last weight to `cast`."""
    grid = (triton.cdiv(max(weight.numel() for weight in (*weights, last)), FOLD_BLOCK),)
    _fold[grid](weights, gain, folded, last, cast, _starts(weights), last.numel(), len(gain), FOLD_BLOCK)


def project_residual(a: Tensor, weight: Tensor, x: Tensor, y: Tensor, squares: Tensor, variant: Variant) -> None:
    """y = x + a weight^T, and partial sums of its squares."""
    tile = tile_for("project_residual", variant, x.dtype)
    sizes = len(x), *weight.shape, SQUARES_WIDTH
    _project_residual[(tiles_of(tile, *x.shape),)](a, weight, x, y, squares, *sizes, DEPTH=tile.depth, **tile.options)


def weight_gradient(dout: Tensor, x: Tensor, out: Tensor) -> None:
    """dout^T x in float32. The sum is over all tokens, which cuBLAS splits better than one Triton program can."""
    if x.is_cuda and x.dtype != torch.float32:
        torch.mm(dout.T, x, out_dtype=torch.float32, out=out)
    else:
        torch.mm(dout.T.float(), x.float(), out=out)


def project_norm_backward(
    dproduct: Tensor,
    dots: Tensor,
    dy: Tensor,
    x: Tensor,
    scales: Tensor,
    weights: tuple[Tensor, ...],
    gain: Tensor,
    folded: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor],
    variant: Variant,
) -> None:
    """Fill the gradients of x, of the gain and of the stacked weights. `dproduct` already has its rows' scales."""
    dx, dgain, dweights = gradients
    weight_gradient(dproduct, x, dfolded := torch.empty_like(dweights))
    tile = tile_for("project_norm_backward", variant, x.dtype)
    grid = (triton.cdiv(len(gain), STRIP_COLUMNS.value) + tiles_of(tile, *x.shape),)
    tensors = dproduct, dots, folded, x, scales, dy, dx, dfolded, weights, gain, dweights, dgain
    sizes = len(x), _starts(weights), len(gain), dots.shape[1]
    _project_norm_backward[grid](*tensors, *sizes, DEPTH=tile.depth, **tile.options)
