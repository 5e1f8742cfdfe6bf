"""Python imports this first in every process on the mock. It supplies the values that the host reads from the card.

Kernels compute nothing, so one rule stands in for them all: a float is about 1, a bool is True, and an integer
is 0. Flags then say that all is well, sums are positive, and an index is in range.
"""

import atexit
import math
import os
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from bench.mock_cuda import counts
from rffm_kernels import backends, equivalence

_aten, _generator = torch.library.Library("aten", "IMPL"), torch.Generator().manual_seed(0)


def _overrides(op: str) -> Callable[[Callable], None]:
    """Replace an op's CUDA kernel by a function, whose first argument is a call of the original."""
    original = torch.library.get_kernel(f"aten::{op}", "CUDA")

    def register(function: Callable) -> None:
        def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
            return function(lambda: original.call_boxed(keys, *args, **kwargs), *args, **kwargs)

        with warnings.catch_warnings(action="ignore"):  # that a kernel was overridden
            _aten.impl(op, kernel, "CUDA", with_keyset=True)

    return register


@_overrides("copy_")
def _copy(original: Callable[[], Tensor], target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    original()
    if target.is_cpu and source.dtype == torch.bool:
        target.fill_(True)
    elif target.is_cpu and target.is_floating_point():
        target.uniform_(1, 1.01, generator=_generator)  # not all alike, or a covariance would be singular
    return target


@_overrides("_local_scalar_dense")
def _item(original: Callable[[], float], source: Tensor) -> float:
    value = original()
    return True if source.dtype == torch.bool else 1.0 if source.is_floating_point() else value


@_overrides("_linalg_check_errors")
def _check_solver(original: Callable[[], None], status: Tensor, name: str, is_matrix: bool) -> None:
    status.any().item()  # the sync that the check costs; here True would mean a failure


torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)

# Errors are floats too, so no candidate could pass the self-check.
equivalence.TOLERANCES.update(dict.fromkeys(equivalence.TOLERANCES, math.inf))
if os.environ.get("MOCK_CUDA_NO_AUTOTUNE"):
    from torch._inductor import config as inductor

    inductor.triton.autotune_pointwise = False
    backends.TUNED_DEVICES.clear()
if os.environ.pop("MOCK_CUDA_SUMMARY", None):  # of this process, and not of its children
    _trace = counts.Trace().__enter__()
    atexit.register(lambda: (_trace.__exit__(), print(_trace.summary())))
