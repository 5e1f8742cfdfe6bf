"""The Triton back end. Launchers get contiguous tensors; kernels compute in float32 and address in int64."""

import functools

import torch
import triton

INTERPRETING: bool = triton.knobs.runtime.interpret
MAX_HEAD_WIDTH = 128

if INTERPRETING:
    from rffm_kernels.triton.interpreter import fix_arithmetic, skip_repeated_work

    fix_arithmetic()
    skip_repeated_work()


def describe() -> str:
    return f"Triton {triton.__version__} kernels for this GPU"


def fuses(dtype: torch.dtype, head_width: int) -> bool:
    """Float32 GEMMs have no tensor cores to use, and cuBLAS does them better."""
    return dtype != torch.float32 and head_width in (0, 32, 64, 128)


def obstacle(device: torch.device, head_width: int) -> str | None:
    if head_width > MAX_HEAD_WIDTH:
        return f"its attention takes head widths up to {MAX_HEAD_WIDTH}, not {head_width}"
    if INTERPRETING:
        return None if device.type == "cpu" else "TRITON_INTERPRET is set, which is for tensors on the CPU"
    if device.type != "cuda":
        return "it needs a GPU, or TRITON_INTERPRET=1 in the environment to run slowly in Triton's interpreter"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return _launch_error(device)


@triton.jit
def _nothing():
    pass


@functools.cache
def _launch_error(device: torch.device) -> str | None:
    """Launch an empty kernel. Triton builds its launcher with the machine's C compiler, which a container may lack."""
    try:
        with torch.cuda.device(device):
            _nothing[(1,)]()
    except Exception as error:  # a compiler can fail in any way
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"a first launch failed ({cause:.200}); Triton needs a C compiler, such as gcc, and Python's headers"
    return None
