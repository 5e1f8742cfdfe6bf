from torch import Tensor

from rffm_kernels.cpu import call


def _sizes(q: Tensor, k: Tensor, offsets: Tensor) -> tuple[int, ...]:
    tokens, query_heads, width = q.shape
    bounds = offsets.numpy()
    if bounds[0] != 0 or bounds[-1] > tokens or (bounds[1:] < bounds[:-1]).any():
        raise ValueError(f"offsets must rise from 0 to at most the number of tokens, {tokens}")
    return len(bounds) - 1, tokens, query_heads, k.shape[1], width


def attention_forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *out: Tensor) -> None:
    call("attention_forward", q, k, v, offsets, *out, *_sizes(q, k, offsets), writes=out)


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, offsets: Tensor, *grads: Tensor
) -> None:
    call("attention_backward", dout, q, k, v, out, log_sums, offsets, *grads, *_sizes(q, k, offsets), writes=grads)
