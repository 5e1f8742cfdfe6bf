"""How long a call keeps its device busy."""

import time
from collections.abc import Callable

import torch

from rffm_kernels.torch_internals import gpu_sleep

HEAD_START_CYCLES = 20_000_000  # about 10 ms


def device_seconds(call: Callable[[], object], device: torch.device) -> float:
    """Time one call. A GPU idles first, while the host queues the launches, which then run as in a CUDA graph."""
    if device.type != "cuda":
        started = time.perf_counter()
        call()
        return time.perf_counter() - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    gpu_sleep(HEAD_START_CYCLES)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
