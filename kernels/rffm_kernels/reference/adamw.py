import torch
from torch import Tensor

from rffm_kernels.reference import widen


def norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in tensors])


def adamw_update(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    settings: Tensor,
    gradient_scale: Tensor,
    proceed: Tensor,
) -> Tensor:
    finite = []
    for p, g, m, v, step, row in zip(parameters, gradients, means, squares, steps, settings, strict=True):
        learning_rate, beta1, beta2, eps, weight_decay = row
        step.add_(proceed)
        gradient = widen(g) * gradient_scale
        mean = m + (1 - beta1) * (gradient - m)
        square = v + (1 - beta2) * (gradient.square() - v)
        direction = (mean / (1 - beta1**step)) / ((square / (1 - beta2**step)).sqrt() + eps)
        parameter = widen(p) * (1 - learning_rate * weight_decay) - learning_rate * direction
        for old, new in (p, parameter), (m, mean), (v, square):
            old.copy_(torch.where(proceed, new, old))
        finite.append(~proceed | norms([p, v]).isfinite().all())
    return torch.stack(finite)
