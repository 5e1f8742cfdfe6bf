"""How large a micro-batch may be."""

import torch
from torch import nn

from rffm.runtime import Runtime

CPU_BUDGET = 3 << 30  # bytes of activations: a CPU gains nothing from more at once
GPU_SHARE = 0.6


def tokens_that_fit(task: nn.Module, runtime: Runtime) -> int:
    """An estimate from shapes and total memory alone, so that a run splits its batches the same way every time."""
    # For each token, backward needs about the input and the output of every matrix. Eager ops keep as much again.
    values = sum(sum(parameter.shape) for parameter in task.parameters() if parameter.dim() == 2)
    per_token = max(1, values) * (8 if runtime.backend == "reference" else runtime.dtype.itemsize)
    if (model := runtime.config.model).recompute:  # every layer's input, and the rest for one layer at a time
        per_token = 2 * per_token // model.layers + 2 * model.layers * model.width * runtime.dtype.itemsize
    if runtime.device.type != "cuda":
        return max(1, CPU_BUDGET // per_token)
    # Weights, their 16-bit copies, two moments, and three sets of gradients while micro-batches are joined.
    fixed = 26 * sum(parameter.numel() for parameter in task.parameters())
    free = torch.cuda.get_device_properties(runtime.device).total_memory - fixed
    return max(1, int(GPU_SHARE * free / per_token))
