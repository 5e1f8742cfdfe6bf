"""One launch serves a whole list of tensors: a program takes one chunk, and finds it through a table of addresses."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from rffm_kernels.triton.rows import read

CHUNK = 4096


@triton.jit
def _my_chunk(chunks_ptr, CHUNK: tl.constexpr):
    """This program's tensor, the chunk's number in it, its elements, and which of them exist."""
    entry = chunks_ptr + 3 * tl.program_id(0)
    tensor, number, size = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    at = number * CHUNK + tl.arange(0, CHUNK)
    return tensor, number, at, at < size


@triton.jit
def _pointer(addresses_ptr, like_ptr):
    return tl.load(addresses_ptr).to(like_ptr.dtype)


@triton.jit
def _sum_squares(like_ptr, addresses_ptr, chunks_ptr, partial_ptr, stride, CHUNK: tl.constexpr):
    tensor, number, at, inside = _my_chunk(chunks_ptr, CHUNK)
    x = read(_pointer(addresses_ptr + tensor, like_ptr) + at, inside).to(tl.float64)
    tl.store(partial_ptr + tensor * stride + number, tl.sum(x * x))


@triton.jit
def _adamw(like_ptr, addresses_ptr, chunks_ptr, settings_ptr, scale_ptr, proceed_ptr, finite_ptr, CHUNK: tl.constexpr):
    if tl.load(proceed_ptr):
        tensor, _, at, inside = _my_chunk(chunks_ptr, CHUNK)
        addresses, settings = addresses_ptr + 5 * tensor, settings_ptr + 5 * tensor
        p_ptr, g_ptr = _pointer(addresses, like_ptr) + at, _pointer(addresses + 1, like_ptr) + at
        m_ptr, v_ptr = _pointer(addresses + 2, like_ptr) + at, _pointer(addresses + 3, like_ptr) + at
        step = tl.load(_pointer(addresses + 4, scale_ptr)).to(tl.float64)

        # In float64, because 1 - beta cancels most of a float32.
        learning_rate, beta1, beta2 = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
        step_size = (learning_rate / (1 - tl.exp(step * tl.log(beta1)))).to(tl.float32)
        correction = tl.rsqrt((1 - tl.exp(step * tl.log(beta2))).to(tl.float32))
        eps, decay = tl.load(settings + 3).to(tl.float32), (1 - learning_rate * tl.load(settings + 4)).to(tl.float32)

        g, m, v = read(g_ptr, inside) * tl.load(scale_ptr), read(m_ptr, inside), read(v_ptr, inside)
        m += (1 - beta1).to(tl.float32) * (g - m)
        v += (1 - beta2).to(tl.float32) * (g * g - v)
        p = (read(p_ptr, inside) * decay - step_size * m / (tl.sqrt(v) * correction + eps)).to(p_ptr.dtype.element_ty)
        v = v.to(v_ptr.dtype.element_ty)
        tl.store(p_ptr, p, inside)
        tl.store(m_ptr, m, inside)
        tl.store(v_ptr, v, inside)

        # Compared, then counted: tl.max would skip a NaN.
        finite = (tl.abs(p.to(tl.float32)) < float("inf")) & (v.to(tl.float32) < float("inf"))
        tl.store(finite_ptr + tensor, False, tl.sum((inside & ~finite).to(tl.int32)) > 0)


@functools.lru_cache(maxsize=64)  # the same lists come back at every step
def _table(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def addresses(tensors: list[Tensor]) -> Tensor:
    return _table(tuple(tensor.data_ptr() for tensor in tensors), tensors[0].device)


@functools.lru_cache(maxsize=64)
def _chunks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    rows = ((tensor, number, size) for tensor, size in enumerate(sizes) for number in range(triton.cdiv(size, CHUNK)))
    return _table(tuple(value for row in rows for value in row), device).view(-1, 3)


def norms(tensors: list[Tensor], out: Tensor) -> None:
    sizes = tuple(tensor.numel() for tensor in tensors)
    chunks, partial = _chunks(sizes, out.device), out.new_zeros(len(sizes), triton.cdiv(max(sizes), CHUNK))
    _sum_squares[(len(chunks),)](tensors[0], addresses(tensors), chunks, partial, partial.shape[1], CHUNK, num_warps=8)
    torch.sqrt(partial.sum(1), out=out)


def adamw_update(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    settings: Tensor,
    gradient_scale: Tensor,
    proceed: Tensor,
    finite: Tensor,
) -> None:
    chunks = _chunks(tuple(parameter.numel() for parameter in parameters), finite.device)
    table = addresses([x for row in zip(parameters, gradients, means, squares, steps, strict=True) for x in row])
    torch._foreach_add_(steps, proceed.float(), alpha=1)  # not in the kernel, where other chunks are reading them
    finite.fill_(True)
    _adamw[(len(chunks),)](parameters[0], table, chunks, settings, gradient_scale, proceed, finite, CHUNK, num_warps=8)
