"""The two halves of a Qwen3 layer. They are the seam between a model and the back ends."""

from typing import NamedTuple

from torch import Tensor

from rffm_kernels.ops.attention import causal_attention
from rffm_kernels.ops.norm import add_rms_norm
from rffm_kernels.ops.project import project
from rffm_kernels.ops.rope import qk_norm_rope
from rffm_kernels.ops.swiglu import swiglu
from rffm_kernels.packing import Packing


class Stream(NamedTuple):
    """The residual stream, (T, D). Its value is `residual + update`: the next norm adds them as it reads them."""

    residual: Tensor
    update: Tensor | None = None


def attention_block(
    stream: Stream,
    packing: Packing,
    rope: tuple[Tensor, Tensor],
    *,
    norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    output: Tensor,
    eps: float = 1e-6,
    backend: str = "auto",
) -> Stream:
    """x + Attention(RMSNorm(x)), with QK-Norm, RoPE and grouped queries. The named tensors are the weights."""
    x, residual = add_rms_norm(*stream, norm, eps, backend)
    q, k, v = (heads.unflatten(1, (-1, query_norm.shape[0])) for heads in project(x, [query, key, value], backend))
    q, k = qk_norm_rope(q, k, query_norm, key_norm, *rope, eps, backend)
    attended = causal_attention(q, k, v, packing.offsets, packing.max_length, backend)
    return Stream(residual, *project(attended.flatten(1), [output], backend))


def mlp_block(
    stream: Stream, *, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor, eps: float = 1e-6, backend: str = "auto"
) -> Stream:
    """x + SwiGLU(RMSNorm(x)). The named tensors are the weights."""
    x, residual = add_rms_norm(*stream, norm, eps, backend)
    gates, ups = project(x, [gate, up], backend)
    return Stream(residual, *project(swiglu(gates, ups, backend), [down], backend))
