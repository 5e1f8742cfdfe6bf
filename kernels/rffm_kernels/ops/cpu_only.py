"""What the ops share whose only kernel is C++ in float32. Anywhere else, torch's own kernels are as good."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rffm_kernels.backends import variant_for


def runs_in_cpp(op: str, backend: str, x: Tensor) -> bool:
    return variant_for(op, backend, x) == "cpu" and x.dtype == torch.float32


def needs_reference(gradient: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched, which the kernels cannot follow."""
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(gradient)


def reference_gradients(
    function: Callable[..., Tensor | list[Tensor]], arguments: Sequence[Tensor | None], douts: Tensor | list[Tensor]
) -> list[Tensor | None]:
    """The gradient of each argument that wants one, by autograd through the reference `function`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Aliases, so that an argument which was computed from another does not count twice.
        aliases = [x if x is None else x.view_as(x) for x in arguments]
        wanted = [x for x in aliases if x is not None and x.requires_grad]
        found = iter(torch.autograd.grad(function(*aliases), wanted, douts, create_graph=create_graph))
    return [next(found) if x is not None and x.requires_grad else None for x in aliases]
