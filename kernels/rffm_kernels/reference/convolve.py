import torch.nn.functional as F
from torch import Tensor


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=(0, weight.shape[3] // 2)).permute(0, 2, 3, 1)
