"""When kernels may stand in for layers: only where nothing could tell the difference."""

from typing import Any

import torch
from torch import Tensor, nn

from rffm_kernels import choose_backend

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def suits_kernels(x: Tensor, fewest_values: int = 1) -> bool:
    """Whether x is large enough, in float32 on a CPU with the kernels, and nothing traces or transforms this call."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and _is_ordinary(x)
        and x.numel() >= max(fewest_values, 1)
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and torch.autograd.forward_ad._current_level < 0
        and not any(getattr(nn.modules.module, f"_global{hooks}") for hooks in HOOKS)
        and choose_backend("auto", x.device).backend == "cpu"
    )


def is_stock(layer: nn.Module, *kinds: type[nn.Module], **settings: Any) -> bool:
    """Whether the layer is exactly of one of these kinds, with these settings, and is neither hooked nor patched."""
    return (
        type(layer) in kinds
        and "forward" not in vars(layer)
        and not any(getattr(layer, hooks) for hooks in HOOKS)
        and all(getattr(layer, name) == value for name, value in settings.items())
        and all(x is None or _is_ordinary(x) for x in layer._parameters.values())
    )


def _is_ordinary(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided
