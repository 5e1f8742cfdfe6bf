import torch
from torch import Tensor


def relu_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.relu().reshape(-1, x.shape[-1]), 0, correction=0)
    return mean, variance


def relu_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return (x.relu() - mean) * (variance + eps).rsqrt() * weight + bias
