"""The stages of CNN and CLDNN. Each calls its layers in turn or, where they are stock, the C++ kernels.

Nothing is kept between calls: the kernels read the layers' own parameters. They leave the channels last in memory,
under the usual shape (B, C, IQ, T).
"""

import torch
from torch import Tensor, nn

import rffm_kernels as ops
from rffm.nn.layers import Flatten
from rffm.nn.layers.batch_norm import BatchNorm2d
from rffm_kernels.torch_internals import has_dispatch_mode, is_plain, is_stock, is_traced, is_transformed

# In a smaller batch, rearranging the weights costs more than the kernels save.
FEWEST_SAMPLES = 256  # for a convolution, over all examples; half as many for one with a large weight
LARGE_WEIGHT = 1 << 17
FEWEST_EXAMPLES = 16  # for a linear layer in eval mode; in training, the arena always pays for its gradient
WIDEST_GRU = 256  # the kernel keeps a copy of the weight's gradient for every dozen examples


def suits_kernels(x: Tensor, backend: str) -> bool:
    """Whether the back end is the C++, x is float32, and nothing traces, transforms or autocasts this call."""
    return (
        not (torch.compiler.is_compiling() or is_traced() or is_transformed() or has_dispatch_mode())
        and (backend != "auto" or (x.is_cpu and x.dtype == torch.float32))  # so that `auto` logs no fallback
        and ops.choose_backend(backend, x.device, x.dtype).backend == "cpu"
        and x.dtype == torch.float32
        and is_plain(x)
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )


def convolution_stage(x: Tensor, conv: nn.Conv2d, relu: nn.Module, norm: nn.BatchNorm2d, backend: str) -> Tensor:
    """Return `norm(relu(conv(x)))`."""
    samples = x.shape[0] * x.shape[-1] if backend == "auto" else FEWEST_SAMPLES  # a named back end runs at any size
    if not (
        suits_kernels(x, backend)
        and is_stock(conv, nn.Conv2d, stride=(1, 1), padding=(0, 3), dilation=(1, 1), groups=1, padding_mode="zeros")
        and samples >= FEWEST_SAMPLES // (2 if conv.weight.numel() >= LARGE_WEIGHT else 1)
        and conv.weight.shape[2:] in ((1, 7), (x.shape[2], 7))
        and is_stock(relu, nn.ReLU)
        and is_stock(norm, BatchNorm2d, nn.BatchNorm2d, affine=True, track_running_stats=True)
        and not any(value is None for value in (norm.bias, norm.momentum, norm.running_mean, norm.running_var))
    ):
        return norm(relu(conv(_usual_layout(x))))
    x = ops.convolve(x.permute(0, 2, 3, 1), conv.weight, conv.bias, "cpu")
    if samples < FEWEST_SAMPLES or x.shape[:-1].numel() < 2:  # too few to pay for a launch, or for a variance
        return norm(relu(x.permute(0, 3, 1, 2).contiguous()))
    return _relu_norm(x, norm).permute(0, 3, 1, 2)


def recurrent_stage(first: Tensor, second: Tensor, flatten: nn.Module, gru: nn.GRU, backend: str) -> Tensor:
    """Return every state of `gru(flatten(cat([first, second], 1)))`."""
    if not (
        suits_kernels(first, backend)
        and suits_kernels(second, backend)
        and is_stock(flatten, Flatten, preserve_time=True)
        and is_stock(gru, nn.GRU, num_layers=1, bidirectional=False, batch_first=True, bias=True)
        and gru.hidden_size <= WIDEST_GRU
    ):
        return gru(flatten(_usual_layout(torch.cat([first, second], 1))))[0]
    # The input weights are a convolution of one tap over I and Q. Taken in two parts, it needs no joined copy.
    weight_ih, weight_hh, bias_ih, bias_hh = gru.all_weights[0]
    weights = weight_ih.unflatten(1, (first.shape[2], -1, 1)).transpose(1, 2)
    inputs = ops.convolve(first.permute(0, 2, 3, 1), weights[:, : first.shape[1]], bias_ih, "cpu")
    inputs += ops.convolve(second.permute(0, 2, 3, 1), weights[:, first.shape[1] :], None, "cpu")
    return ops.gru(inputs.squeeze(1), weight_hh, bias_hh, "cpu")


def dense_stage(
    x: Tensor, flatten: nn.Module, dense: nn.Linear, relu: nn.Module, norm: nn.Module, backend: str
) -> Tensor:
    """Return `norm(relu(dense(flatten(x))))`."""
    x = flatten(_usual_layout(x))
    if not (
        suits_kernels(x, backend)
        and is_stock(dense, nn.Linear)
        and dense.bias is not None
        and (backend != "auto" or dense.training or len(x) >= FEWEST_EXAMPLES)
    ):
        return norm(relu(dense(x)))
    return norm(relu(ops.project(x, [dense.weight], "cpu")[0] + dense.bias))


def _usual_layout(x: Tensor) -> Tensor:
    """Return x as a hook or a user's layer that calls `view` expects it."""
    return x.contiguous() if x.is_cpu else x


def _relu_norm(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    mean, variance, batches, momentum = norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum
    assert mean is not None and variance is not None and batches is not None and momentum is not None
    if not norm.training:
        return ops.relu_norm(x, norm.weight, norm.bias, mean, variance, norm.eps, "cpu")[0]
    y, batch_mean, batch_variance = ops.relu_norm(x, norm.weight, norm.bias, None, None, norm.eps, "cpu")
    count = x.shape[:-1].numel()
    # Through `data`, as in torch's own update, so that an earlier graph which saved these buffers can still run.
    mean.data.lerp_(batch_mean, momentum)
    variance.data.lerp_(batch_variance * (count / (count - 1)), momentum)
    batches.add_(1)
    return y
