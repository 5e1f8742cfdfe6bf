from torch import Tensor

from rffm_kernels.cpu import call


def shape_of(offsets: Tensor, tokens: int, query_heads: int, kv_heads: int, width: int) -> list[int]:
    """The Shape of attention.h, once the offsets are known to stay inside it."""
    bounds = offsets.numpy().tolist()
    if bounds[0] != 0 or bounds[-1] > tokens or bounds != sorted(bounds):
        raise ValueError(f"offsets must rise from 0 to at most the number of tokens, {tokens}")
    return [len(bounds) - 1, tokens, query_heads, kv_heads, width]


def attention_forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *out: Tensor) -> None:
    call("attention_forward", q, k, v, offsets, *out, shape_of(offsets, *q.shape[:2], *k.shape[1:]), writes=out)


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, offsets: Tensor, *grads: Tensor
) -> None:
    call(
        "attention_backward",
        dout,
        q,
        k,
        v,
        out,
        log_sums,
        offsets,
        *grads,
        shape_of(offsets, *q.shape[:2], *k.shape[1:]),
        writes=grads,
    )
