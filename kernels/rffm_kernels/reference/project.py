import torch.nn.functional as F
from torch import Tensor


def project(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [F.linear(x, weight.to(x.dtype)) for weight in weights]
