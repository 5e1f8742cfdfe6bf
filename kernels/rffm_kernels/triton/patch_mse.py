import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.formulas import inverse_rms, row_sums
from rffm_kernels.triton.rows import Tiling, read, tile_at


@triton.jit(do_not_specialize=["rows"])
def _patch_errors(
    prediction_ptr, target_ptr, mask_ptr, derrors_ptr, out_ptr, rows, eps,
    E: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes each row's squared error or, given that sum's gradient, the prediction's."""
    row, column, inside = tile_at(tl.program_id(0), rows, E, ROWS, COLUMNS)
    at = row * E + column
    valid = tl.load(mask_ptr + at, inside, other=0) != 0
    count = tl.maximum(row_sums(valid.to(tl.float32)), 1.0)
    target = tl.where(valid, read(target_ptr + at, inside), 0.0)
    mean = (row_sums(target.to(tl.float64)) / count).to(tl.float32)  # exact for a constant patch
    centered = tl.where(valid, target - mean, 0.0)
    normalized = centered * inverse_rms(row_sums(centered * centered), count, eps)
    error = tl.where(valid, read(prediction_ptr + at, inside) - normalized, 0.0)
    if derrors_ptr is None:
        tl.store(out_ptr + row, row_sums(error * error), row < rows)
    else:
        tl.store(out_ptr + at, 2 * read(derrors_ptr + row, row < rows) * error, inside)


def patch_errors_forward(prediction: Tensor, target: Tensor, mask: Tensor, eps: float, errors: Tensor) -> None:
    patch_errors_backward(None, prediction, target, mask, eps, errors)


def patch_errors_backward(
    derrors: Tensor | None, prediction: Tensor, target: Tensor, mask: Tensor, eps: float, out: Tensor
) -> None:
    width = mask.shape[-1]
    rows, tiling = mask.numel() // width, Tiling.of(width)
    _patch_errors[(tiling.tiles(rows),)](prediction, target, mask, derrors, out, rows, eps, width, **tiling.options)
