from torch import Tensor

from rffm_kernels.cpu import call


def qk_norm_rope_forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, *out: Tensor
) -> None:
    for x, weight, y in zip((q, k), (q_weight, k_weight), out, strict=True):
        call("norm_rope_forward", x, weight, cos, sin, y, *x.shape, float(eps), writes=[y])


def qk_norm_rope_backward(
    dq_out: Tensor,
    dk_out: Tensor,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    *out: Tensor,
) -> None:
    for dy, x, weight, grads in (dq_out, q, q_weight, out[0::2]), (dk_out, k, k_weight, out[1::2]):
        call("norm_rope_backward", dy, x, weight, cos, sin, *grads, *x.shape, float(eps), writes=grads)
