from torch import Tensor

from rffm_kernels.reference import widen


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = widen(x)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed = x.clone() if update is None else (x + update).to(x.dtype)
    return rms_norm(summed, weight, eps).to(x.dtype), summed
