"""Which back end runs an op, and why."""

import functools
import importlib
import logging
from typing import NamedTuple

import torch

KERNEL_BACKENDS = ("triton", "cpu")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

log = logging.getLogger("rffm_kernels")


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot run."""


class Choice(NamedTuple):
    backend: str
    reason: str


def choose_backend(name: str, device: torch.device, dtype: torch.dtype = torch.float32, head_width: int = 0) -> Choice:
    """Resolve `auto`, `triton`, `cpu` or `reference` for tensors of this kind. Only `auto` falls back."""
    return _choose(name, device, dtype, head_width)


def backend_for(name: str, like: torch.Tensor, head_width: int = 0) -> str:
    return _choose(name, like.device, like.dtype, head_width).backend


@functools.cache
def _choose(name: str, device: torch.device, dtype: torch.dtype, head_width: int) -> Choice:
    if name == "reference":
        return Choice(name, "asked for by name")
    if name in KERNEL_BACKENDS:
        if obstacle := _obstacle(name, device, dtype, head_width):
            raise BackendError(f"the {name} back end cannot run: {obstacle}")
        return Choice(name, "asked for by name")
    if name != "auto":
        raise BackendError(f"unknown back end {name!r}: choose auto, triton, cpu or reference")
    best = "triton" if device.type == "cuda" else "cpu"
    if obstacle := _obstacle(best, device, dtype, head_width):
        return _fall_back(f"the {best} back end cannot run: {obstacle}")
    return Choice(best, importlib.import_module(f"rffm_kernels.{best}").describe())


def _obstacle(name: str, device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    if dtype not in KERNEL_DTYPES:
        return f"it takes float32, bfloat16 or float16, not {dtype}"
    try:
        backend = importlib.import_module(f"rffm_kernels.{name}")
    except ImportError as error:
        return str(error)
    return backend.obstacle(device, head_width)


@functools.cache  # so that each reason is said once
def _fall_back(reason: str) -> Choice:
    log.warning("Using the reference back end, because %s", reason)
    return Choice("reference", reason)
