"""The C++ back end: csrc/ behind a plain C interface, built once for each instruction set."""

import ctypes
import importlib.util
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rffm_kernels.arena import empty

BUILDS = ["avx512_bf16", "avx512", "avx2", "default"]  # a processor that runs one runs all after it


def _load() -> tuple[str, ctypes.CDLL]:
    """The best build that is there and that this processor runs. An older compiler cannot make them all."""
    # torch has already asked the processor, and ATEN_CPU_CAPABILITY lowers its answer.
    best = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "default")
    if best == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        best = "avx512_bf16"
    for name in BUILDS[BUILDS.index(best) :]:
        if spec := importlib.util.find_spec(f"{__name__}._{name}"):
            try:
                return name, ctypes.CDLL(spec.origin)
            except OSError as error:
                raise ImportError(error) from error
    raise ImportError("it was not built; reinstall rffm with a C++17 compiler that has OpenMP")


INSTRUCTION_SET, _library = _load()


def describe() -> str:
    return f"C++ kernels for this processor, {INSTRUCTION_SET} build"


def fuses(dtype: torch.dtype, head_width: int) -> bool:
    """Not in bf16 where the processor has matrix units, which only torch's BLAS drives."""
    return dtype != torch.bfloat16 or not any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "bf16")))


def obstacle(device: torch.device, head_width: int) -> str | None:
    return None if device.type == "cpu" else f"it needs tensors on the CPU, not on {device}"


def call(name: str, *arguments: Any, writes: Sequence[Tensor]) -> None:
    """Call a C function. Tensors become pointers, lists become arrays or structs, and numbers become int64 or double.

    Tensors of another floating-point dtype pass through float32 copies; those in `writes` are copied back.
    """
    copies: dict[int, Tensor] = {}

    def address(tensor: Tensor) -> int:
        if tensor.dtype is not torch.float32 and tensor.is_floating_point():
            if id(tensor) not in copies:
                copies[id(tensor)] = empty(tensor, dtype=torch.float32).copy_(tensor)
            tensor = copies[id(tensor)]
        return tensor.data_ptr()

    def convert(value: Any) -> Any:
        match value:
            case Tensor():
                return ctypes.c_void_p(address(value))
            case int():
                return ctypes.c_int64(value)
            case float():
                return ctypes.c_double(value)
            case list():
                items = array("q", [item if isinstance(item, int) else address(item) for item in value])
                return (ctypes.c_int64 * len(items)).from_buffer(items)
        return None

    _library.use_threads(ctypes.c_int64(torch.get_num_threads()))
    getattr(_library, name)(*map(convert, arguments))
    if _library.ran_out_of_memory():
        raise MemoryError(f"the C++ kernel {name} could not allocate its working memory")
    for tensor in writes if copies else ():
        if id(tensor) in copies:
            tensor.copy_(copies[id(tensor)])
