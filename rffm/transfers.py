"""Copies to and from a GPU that do not wait for the work in its queue."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on `device`. It goes through pinned memory, since a pageable copy may wait for the stream."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    with torch.cuda.device(device):  # or pinning would start up the first GPU
        return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """A copy to the host. `result()` waits only for the work that was queued before it began."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def result(self) -> Tensor:
        if self._arrived is None:
            return self._copy
        self._arrived.synchronize()
        return self._copy.clone()  # pinned memory is scarce, and the caller may keep this
