import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.formulas import swiglu, swiglu_gradients
from rffm_kernels.triton.rows import TILE, read


@triton.jit
def _swiglu_forward(gate_ptr, up_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, swiglu(read(gate_ptr + at, at < size), read(up_ptr + at, at < size)), at < size)


@triton.jit
def _swiglu_backward(dout_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    dout, gate, up = read(dout_ptr + at, at < size), read(gate_ptr + at, at < size), read(up_ptr + at, at < size)
    dgate, dup = swiglu_gradients(dout, gate, up)
    tl.store(dgate_ptr + at, dgate, at < size)
    tl.store(dup_ptr + at, dup, at < size)


def swiglu_forward(gate: Tensor, up: Tensor, out: Tensor) -> None:
    _swiglu_forward[(triton.cdiv(gate.numel(), TILE),)](gate, up, out, gate.numel(), TILE)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor, dgate: Tensor, dup: Tensor) -> None:
    _swiglu_backward[(triton.cdiv(gate.numel(), TILE),)](dout, gate, up, dgate, dup, gate.numel(), TILE)
