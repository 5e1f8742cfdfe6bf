"""Batched inference, which `Model.outputs`, evaluation, prediction and embedding all run on."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from rffm.runtime import dtype_of
from rffm.transfers import Download, upload

if TYPE_CHECKING:
    from rffm.nn.model import Model

T = TypeVar("T")

CPU_SAMPLES, GPU_SAMPLES = 1 << 17, 1 << 20  # in a batch
GPU_BYTES_PER_SAMPLE = 1 << 14  # of a card's memory: twice what CNN's activations take in float32


def examples_at_once(model: "Model") -> int:
    """Return the batch size that keeps the model's device busy."""
    samples = CPU_SAMPLES
    if (device := model.device).type == "cuda":
        samples = min(GPU_SAMPLES, torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_SAMPLE)
    return max(1, samples // model.input_samples)


def infer(model: "Model", batches: Iterable[tuple[T, Tensor]]) -> Iterator[tuple[T, Tensor]]:
    """Yield each batch's tag and its outputs on the CPU, computed in eval mode at `model.precision`.

    On a GPU the next batch is read and queued before this one's outputs are waited for.
    """
    if any(module.training for module in model.modules()):  # setting it again would slow a single example
        model.eval()
    weight = next(model.parameters(), torch.empty(0))
    bf16 = dtype_of(model.precision, weight.device) == torch.bfloat16
    queued: deque[tuple[T, Download]] = deque()
    for tag, x in batches:
        with torch.no_grad(), torch.autocast(weight.device.type, torch.bfloat16) if bf16 else nullcontext():
            outputs = model(upload(x, weight.device).to(x.dtype if x.is_complex() else weight.dtype))
        queued.append((tag, Download(outputs.float() if bf16 else outputs)))
        if len(queued) > weight.is_cuda:
            tag, download = queued.popleft()
            yield tag, download.result()
    yield from ((tag, download.result()) for tag, download in queued)
