import torch
from torch import Tensor

from rffm_kernels.reference.norm import rms_norm


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    cos, sin = cos[:, None], sin[:, None]  # the same angles for every head

    def norm_rope(x: Tensor, weight: Tensor) -> Tensor:
        a, b = rms_norm(x, weight, eps).chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    return norm_rope(q, q_weight), norm_rope(k, k_weight)
