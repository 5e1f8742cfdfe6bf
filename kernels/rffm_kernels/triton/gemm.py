"""What the two fused blocks share: the GEMM's main loop, and the epilogues that carry the residual stream and its norm.

RMSNorm(x) W^T is scale * (x W'^T), where W' is W times the norm's gain, and scale is one number for each token. So the
gain is folded into the 16-bit copy of the weights, the GEMM's epilogue scales its rows, and the GEMM that wrote x has
already summed its squares. Backward, the gain's gradient follows from that of W'. No pass is made for the norm.

Each kernel is a loop over its program's tiles: one, or many if it is persistent. Its operands are pointers or TMA
descriptors. Those are encoded on the host and passed by value, so a CUDA graph captures them with the launch.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rffm_kernels.triton.formulas import inverse_rms, norm_gradient, row_sums
from rffm_kernels.triton.rows import read
from rffm_kernels.triton.tiles import tile_for
from rffm_kernels.variants import SQUARES_WIDTH, Tile, Variant

FOLD_BLOCK = 2048
STRIP_ROWS, STRIP_COLUMNS = tl.constexpr(256), tl.constexpr(8)  # 8 float32 columns are one 32-byte sector


@triton.jit
def my_tiles(
    tokens, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PERSISTENT: tl.constexpr,
    SKIP: tl.constexpr = 0,
):  # fmt: skip
    """Return how many tiles of a (tokens, N) output this program computes. The first SKIP programs have other work."""
    if PERSISTENT:
        tiles = tl.cdiv(tokens, ROWS) * ((N + COLUMNS - 1) // COLUMNS)
        return tl.cdiv(tiles + SKIP - tl.program_id(0), tl.num_programs(0) - SKIP)
    else:
        return 1


@triton.jit
def my_tile(i, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SKIP: tl.constexpr = 0):
    """Return the first row of this program's i-th tile, and its number along the row. Neighbours share rows in L2."""
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) - SKIP + i * (tl.num_programs(0) - SKIP)
    return tile // ACROSS * ROWS, tile % ACROSS


@triton.jit
def tile_indices(first_row, across, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return a tile's rows, (ROWS, 1) in int64, and its columns, (1, COLUMNS)."""
    return first_row.to(tl.int64) + tl.arange(0, ROWS)[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def matmul(
    a, b, first_row, across, tokens, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STACKED: tl.constexpr,
):  # fmt: skip
    """Return one tile of a (tokens, K) times b, which is (K, N) if STACKED is 0.

    Otherwise b is the weights of linear layers, (STACKED, N, K), and the tile joins the same columns of each.
    """
    EACH: tl.constexpr = COLUMNS // STACKED if STACKED else COLUMNS
    row, column = tile_indices(first_row, 0, ROWS, COLUMNS)
    layer, column = column // EACH, across * EACH + column % EACH
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, K, DEPTH):
        if isinstance(a, tl.tensor_descriptor):  # TMA reads zeros past the edges
            a_tile = a.load([first_row, first])
            if STACKED:
                b_tile = tl.trans(b.load([0, across * EACH, first]).reshape(COLUMNS, DEPTH))
            else:
                b_tile = b.load([first, across * EACH])
        else:
            k, a_mask, b_mask = first + tl.arange(0, DEPTH), row < tokens, column < N
            if K % DEPTH:
                a_mask, b_mask = a_mask & (k[None, :] < K), b_mask & (k[:, None] < K)
            a_tile = tl.load(a + row * K + k[None, :], a_mask, other=0.0)
            b_at = b + (layer * N + column) * K + k[:, None] if STACKED else b + column + k[:, None] * N
            b_tile = tl.load(b_at, b_mask, other=0.0)
        total = tl.dot(a_tile, b_tile, total, input_precision="ieee")
    return total


@triton.jit
def halves(x):
    """Return the left and right half of a tile. A thread holds matching columns of both, so this moves nothing."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def sum_parts(ptr, row, live, PARTS: tl.constexpr):
    total = read(ptr + row * PARTS, live)
    for part in tl.static_range(1, PARTS):
        total += read(ptr + row * PARTS + part, live)
    return total


@triton.jit
def normed_matmul(
    x, folded, squares_ptr, first_row, across, tokens, eps,
    N: tl.constexpr, D: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STACKED: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """Return one tile of RMSNorm(x) W^T, and each row's scale, 1 / RMS."""
    row, _ = tile_indices(first_row, across, ROWS, COLUMNS)
    if not PERSISTENT:  # early, to hide the latency
        squares = sum_parts(squares_ptr, row, row < tokens, PARTS)
    total = matmul(x, folded, first_row, across, tokens, N, D, ROWS, COLUMNS, DEPTH, STACKED)
    if PERSISTENT:  # late, or each stage of the pipeline would hold them in registers
        squares = sum_parts(squares_ptr, row, row < tokens, PARTS)
    scale = inverse_rms(squares, D, eps)
    return total * scale, scale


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
    a, weight, x_ptr, y_ptr, squares_ptr, tokens, D: tl.constexpr, K: tl.constexpr, PART: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (D + PART - 1) // PART
    for i in tl.range(my_tiles(tokens, D, ROWS, COLUMNS, PERSISTENT), flatten=PERSISTENT):
        first_row, across = my_tile(i, D, ROWS, COLUMNS)
        y = matmul(a, weight, first_row, across, tokens, D, K, ROWS, COLUMNS, DEPTH, 1)
        row, column = tile_indices(first_row, across, ROWS, COLUMNS)
        inside = (row < tokens) & (column < D)
        y = (y + read(x_ptr + row * D + column, inside)).to(y_ptr.dtype.element_ty)
        tl.store(y_ptr + row * D + column, y, inside)
        # There is one sum for every PART columns, whatever the tile. A wider tile fills its first, and zeroes the rest.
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
    dprojected, folded, dots_ptr, x_ptr, scales_ptr, dy_ptr, dx_ptr,
    dfolded_ptr, weights, gain_ptr, dweights_ptr, dgain_ptr, tokens,
    STARTS: tl.constexpr, D: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """The first few programs unfold the weights' gradients: alone, that would leave most of the GPU idle."""
    STRIPS: tl.constexpr = (D + STRIP_COLUMNS - 1) // STRIP_COLUMNS
    K: tl.constexpr = STARTS[len(weights)]
    if tl.program_id(0) < STRIPS:
        _unfold(tl.program_id(0), dfolded_ptr, weights, gain_ptr, dweights_ptr, dgain_ptr, STARTS, D)
    else:
        for i in tl.range(my_tiles(tokens, D, ROWS, COLUMNS, PERSISTENT, STRIPS), flatten=PERSISTENT):
            first_row, across = my_tile(i, D, ROWS, COLUMNS, STRIPS)
            scaled_dunit = matmul(dprojected, folded, first_row, across, tokens, D, K, ROWS, COLUMNS, DEPTH, 0)
            row, column = tile_indices(first_row, across, ROWS, COLUMNS)
            at, live = row * D + column, row < tokens
            inside = live & (column < D)
            scale, dot = read(scales_ptr + row, live), sum_parts(dots_ptr, row, live, PARTS)
            dx = norm_gradient(scaled_dunit, read(x_ptr + at, inside), scale, dot, D)
            tl.store(dx_ptr + at, dx + read(dy_ptr + at, inside), inside)


def programs(tile: Tile, x: Tensor, columns: int) -> int:
    """Return the grid of a GEMM whose output has x's rows."""
    tiles = triton.cdiv(len(x), tile.rows) * triton.cdiv(columns, tile.columns)
    if not tile.persistent:
        return tiles
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
    return min(tiles, sms * tile.persistent)


def operands(tile: Tile, a: Tensor, b: Tensor) -> tuple[Tensor | TensorDescriptor, ...]:
    """Return the a and b of `matmul`: TMA descriptors for a persistent tile, if every row is aligned to 16 bytes."""
    if not tile.persistent or not len(a) or any(x.data_ptr() % 16 or x.shape[-1] * x.itemsize % 16 for x in (a, b)):
        return a, b
    block = [len(b), tile.columns // len(b), tile.depth] if b.dim() == 3 else [tile.depth, tile.columns]
    return TensorDescriptor.from_tensor(a, [tile.rows, tile.depth]), TensorDescriptor.from_tensor(b, block)


def _starts(weights: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(sum(map(len, weights[:i])) for i in range(len(weights) + 1))


def allocate_common(x: Tensor, stacked: list[Tensor], last: Tensor) -> list[Tensor]:
    """Allocate the output's squares, the norm's scales, and the 16-bit weights: stacked and folded, and the last."""
    tokens, width = x.shape
    squares = x.new_empty(tokens, -(-width // SQUARES_WIDTH), dtype=torch.float32)
    scales = x.new_empty(tokens, dtype=torch.float32)
    return [squares, scales, x.new_empty(sum(weight.shape[0] for weight in stacked), width), x.new_empty(last.shape)]


def squares_of(x: Tensor, squares: Tensor | None) -> Tensor:
    """Return x's partial sums of squares, which only a block that follows no fused one has to compute."""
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
    grid = (programs(tile, x, x.shape[1]),)
    _project_residual[grid](*operands(tile, a, weight[None]), x, y, squares, *sizes, **tile.options)


def weight_gradient(dout: Tensor, x: Tensor, out: Tensor) -> None:
    """dout^T x in float32. The sum is over all tokens, which cuBLAS splits better than one Triton program can."""
    if x.is_cuda and x.dtype != torch.float32:
        torch.mm(dout.T, x, out_dtype=torch.float32, out=out)
    else:
        torch.mm(dout.T.float(), x.float(), out=out)


def project_norm_backward(
    dprojected: Tensor,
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
    """Fill the gradients of x, of the gain and of the stacked weights. `dprojected` already has its rows' scales."""
    dx, dgain, dweights = gradients
    weight_gradient(dprojected, x, dfolded := torch.empty_like(dweights))
    tile = tile_for("project_norm_backward", variant, x.dtype)
    grid = (triton.cdiv(len(gain), STRIP_COLUMNS.value) + programs(tile, x, len(gain)),)
    tensors = *operands(tile, dprojected, folded), dots, x, scales, dy, dx, dfolded, weights, gain, dweights, dgain
    sizes = len(x), _starts(weights), len(gain), dots.shape[1]
    _project_norm_backward[grid](*tensors, *sizes, **tile.options)
