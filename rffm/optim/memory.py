"""How a step fits into memory: its micro-batches, and how much each layer keeps for the backward pass.

The plan follows from shapes and the card's total memory alone, so that a run splits its batches the same way every
time. The figures for a GPU were fitted to torch's allocator, on the mock CUDA runtime.
"""

import logging
import math
from typing import NamedTuple

import torch
from torch import nn

from rffm.batch import PREFIX_LENGTH
from rffm.errors import ConfigError
from rffm.models.qwen3 import Layer, Qwen3Backbone
from rffm.runtime import Runtime, sizes_of

CPU_BUDGET = 3 << 30  # bytes of activations: a CPU gains nothing from more at once
OUTSIDE_TORCH = 1600 << 20  # the CUDA contexts of this process and of autotuning's
WORKSPACES = 900 << 20  # cuBLAS, the batches in flight and validation's linear predictor
FRAGMENTATION = 1.15  # bytes reserved for each byte of activations
BUSY_TOKENS = 1 << 15  # a GPU gains little from a larger micro-batch


class MemoryPlan(NamedTuple):
    micro_batch_tokens: int
    recompute: bool  # keep only each layer's input
    spare_memory: bool  # autotuning may choose variants that keep more, such as gate and up


def plan_memory(task: nn.Module, runtime: Runtime, ranks: int = 1) -> MemoryPlan:
    """Return the fastest plan that fits. An explicit `train.micro_batch_tokens` is taken on trust."""
    config = runtime.config
    asked, recompute = config.train.micro_batch_tokens, config.model.recompute
    if runtime.device.type != "cuda":
        fitting = max(1, CPU_BUDGET // _bytes_on_cpu(task, runtime))
        return MemoryPlan(fitting if asked == "auto" else asked, recompute, False)

    card = torch.cuda.get_device_properties(runtime.device)
    rows = config.views * config.data.batch_size
    example = (PREFIX_LENGTH + config.data.patches) * min(config.group_rows, rows)  # the least that can be split off
    batch = example * math.ceil(rows / config.group_rows / ranks)

    def tokens_that_fit(recompute: bool, spare_memory: bool) -> int:
        fixed, per_token = _bytes_on_gpu(task, runtime, recompute, spare_memory)
        return int((card.total_memory - OUTSIDE_TORCH - fixed) / per_token)

    lean, spare = tokens_that_fit(recompute, False), tokens_that_fit(recompute, True)
    if asked != "auto":
        return MemoryPlan(asked, recompute, spare >= min(max(asked, example), batch))
    if spare >= (batch if lean >= batch else max(example, BUSY_TOKENS)):
        return MemoryPlan(spare, recompute, True)
    if lean >= example:
        return MemoryPlan(lean, recompute, False)

    needed = OUTSIDE_TORCH + peak_bytes(task, runtime, MemoryPlan(example, recompute, False), example)
    problem = (
        f"training on one example of {example:,} tokens needs about {needed / 1e9:.1f} GB, "
        f"and {card.name} has {card.total_memory / 1e9:.1f} GB"
    )
    if (recomputing := tokens_that_fit(True, False)) < example:
        raise ConfigError(f"{problem}. Take a smaller model or fewer data.patches, or a larger GPU")
    if config.compile is True:
        raise ConfigError(f"{problem}. It would fit with model.recompute, which needs compile set to auto or false")
    logging.getLogger("rffm").warning("Recomputing each layer in the backward pass, because %s", problem)
    return MemoryPlan(recomputing, True, False)


def apply_plan(plan: MemoryPlan, task: nn.Module, runtime: Runtime) -> Runtime:
    """Tell the task's backbones, and return the runtime to train with: a compiled step would ignore recomputation."""
    for backbone in _backbones(task):
        backbone.recompute |= plan.recompute
        backbone.spare_memory = plan.spare_memory
    return runtime._replace(compile=runtime.compile and not plan.recompute)


def peak_bytes(task: nn.Module, runtime: Runtime, plan: MemoryPlan, tokens: int) -> int:
    """Return the most that torch should reserve on a GPU, in a run whose batches have that many positions."""
    fixed, per_token = _bytes_on_gpu(task, runtime, plan.recompute, plan.spare_memory)
    return int(fixed + per_token * min(tokens, plan.micro_batch_tokens))


def _bytes_on_gpu(task: nn.Module, runtime: Runtime, recompute: bool, spare_memory: bool) -> tuple[int, float]:
    """Return the bytes that do not depend on the batch, and those for each token."""
    # In float32: weights, two moments, and gradients as autograd returns them, flat, and summed over micro-batches.
    per_parameter = 24 + (2 if runtime.dtype == torch.bfloat16 else 0)
    fixed = WORKSPACES + per_parameter * sum(parameter.numel() for parameter in task.parameters())
    backbones = _backbones(task)
    inside = {parameter for backbone in backbones for parameter in backbone.parameters()}
    per_token = getattr(task, "bytes_per_token", None) or 8 * _matrix_sides(task, without=inside)
    per_token += sum(_backbone_bytes(backbone, runtime, recompute, spare_memory) for backbone in backbones)
    return fixed, max(1, FRAGMENTATION * per_token)


def _backbone_bytes(backbone: Qwen3Backbone, runtime: Runtime, recompute: bool, spare_memory: bool) -> float:
    """Return the bytes for each token: what the layers keep for backward, and one layer's temporaries."""
    sizes, itemsize, layers = sizes_of(runtime.config), runtime.dtype.itemsize, len(backbone.layers)
    width, hidden = sizes.width, sizes.feed_forward
    query, key = sizes.query_heads * sizes.head_width, sizes.kv_heads * sizes.head_width
    unfused = itemsize * (4 * width + 3 * hidden + 6 * query + 5 * key)  # no autotuning candidate keeps more
    if runtime.backend == "reference" or not all(isinstance(x, Layer) and x.stock_weights() for x in backbone.layers):
        kept = (2.6 if itemsize == 2 else 4) * (6 * width + 4 * hidden + 9 * query + 3 * key)  # norms keep float32
    elif runtime.fuses and not spare_memory:
        kept = itemsize * (2 * width + hidden + 3 * query + 3 * key) + 100  # and a few float32 scales
    else:
        kept = unfused
    stream = itemsize * width * (1 if kept < unfused else 2)  # an unfused layer hands on its residual and its update
    stored = kept + layers * stream if recompute else layers * kept
    return stored + 2 * min(kept, unfused)  # twice, since validation cannot use a CUDA graph's memory


def _bytes_on_cpu(task: nn.Module, runtime: Runtime) -> int:
    """Return the bytes for each token. Eager ops keep about twice what the kernels do."""
    model, itemsize = runtime.config.model, runtime.dtype.itemsize
    per_token = _matrix_sides(task, without=set()) * (8 if runtime.backend == "reference" else itemsize)
    if model.recompute:
        per_token = 2 * per_token // model.layers + 2 * model.layers * model.width * itemsize
    return max(1, getattr(task, "bytes_per_token", 0) or per_token)


def _matrix_sides(task: nn.Module, without: set[nn.Parameter]) -> int:
    """For each token, backward needs about the input and the output of every matrix."""
    return sum(sum(x.shape) for x in task.parameters() if x.dim() == 2 and x not in without)


def _backbones(task: nn.Module) -> list[Qwen3Backbone]:
    return [module for module in task.modules() if isinstance(module, Qwen3Backbone)]
