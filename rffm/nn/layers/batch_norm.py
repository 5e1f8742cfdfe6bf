"""BatchNorm that can train on any batch. One value has no variance, so it is normalized by the running statistics."""

import torch.nn.functional as F
from torch import Tensor, nn

from rffm_kernels.torch_internals import BatchNorm


class _AnyBatch(BatchNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.numel() <= self.num_features:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


class BatchNorm1d(_AnyBatch, nn.BatchNorm1d):
    pass


class BatchNorm2d(_AnyBatch, nn.BatchNorm2d):
    pass
