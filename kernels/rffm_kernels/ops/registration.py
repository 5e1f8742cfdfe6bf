"""Two decorators that turn typed functions into torch ops in the `rffm` namespace.

They do without `torch.library.custom_op`, whose wrappers take longer than a small kernel, and import the compiler.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("rffm", "FRAGMENT")


def public(mutates: Sequence[str] = ()) -> Callable[[F], F]:
    """Register a function that checks its arguments and calls a back end as `torch.ops.rffm.NAME`.

    The function itself is left as it is. The compiler then traces it, and keys its caches by the variant that it chose.
    """

    def register(function: F) -> F:
        _library.define(function.__name__ + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


def kernel(mutates: Sequence[str] = (), file: str = "") -> Callable[[Callable[..., Any]], OpOverload]:
    """Register a launch that is opaque to the compiler, from a function that only allocates its outputs.

    That function's last argument is the variant. The launch is the back end's function of the same name, by default in
    the file of the same name. It gets the other arguments, contiguous, then the outputs to fill, and any pinned tiles.
    """

    def register(allocate: Callable[..., Any]) -> OpOverload:
        module, name = file or allocate.__module__.rpartition(".")[2], allocate.__name__

        @functools.cache
        def launcher(variant: str) -> Callable[..., None]:
            launch, pins = getattr(file_of(variant, module), name.lstrip("_")), variant.partition(":")[2]
            return functools.partial(launch, pins=pins) if "=" in pins else launch

        @functools.wraps(allocate)
        def run(*args: Any) -> Any:
            outputs = allocate(*args)
            filled = outputs if isinstance(outputs, tuple) else (outputs,)
            with torch.cuda.device_of(filled[0][0] if isinstance(filled[0], list) else filled[0]):
                launcher(args[-1])(*map(_contiguous, args[:-1]), *filled)
            return outputs

        return opaque(run, allocate, mutates)

    return register


def opaque(function: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()) -> OpOverload:
    """Register an op that the compiler calls as it is. `fake` gives the shapes of its outputs."""
    name, untraced = function.__name__, torch._disable_dynamo(function)
    _library.define(name + torch.library.infer_schema(function, mutates_args=mutates), tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.rffm, name).default
    written = [i for i, argument in enumerate(op._schema.arguments) if argument.name in mutates]

    def run(*args: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):  # torch would only warn, and leave it out
            raise RuntimeError(f"{op} has no derivative; the reference back end has")
        for i in written:
            torch.autograd.graph.increment_version(args[i])
        return (untraced if "torch._dynamo" in sys.modules else function)(*args)

    def trace(*args: Any) -> Any:
        _introduce_to_inductor(op)
        return fake(*args)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, trace, lib=_library)
    return op


@functools.cache
def _introduce_to_inductor(op: OpOverload) -> None:
    """On meeting an op that it does not know, torch 2.11 writes out the whole ancestry of its arguments for a log line.
    That is exponential in the layers, and from four on it never ends."""
    if torch.__version__ < "2.14":
        from torch._inductor import lowering

        lowering.make_fallback(op, layout_constraint=lowering.constrain_to_fake_tensors, warn=False)


def _copy(x: Tensor) -> Tensor:
    return x.clone()


_opaque_copy = opaque(_copy, torch.empty_like)


def computed_once(x: Tensor) -> Tensor:
    """For a constant that every layer takes. The compiler would work it out again for each."""
    return _opaque_copy(x) if torch.compiler.is_compiling() else x


@functools.cache
def file_of(variant: str, name: str) -> ModuleType:
    """One of the files of a variant's back end."""
    return importlib.import_module(f"rffm_kernels.{variant.partition(':')[0]}.{name}")


def _contiguous(value: Any) -> Any:
    if isinstance(value, list):
        return [tensor.contiguous() for tensor in value]
    return value.contiguous() if isinstance(value, Tensor) else value


def expect(
    name: str, tensor: Tensor, shape: Sequence[int], device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Refuse an argument that a kernel would misread. With no `dtype`, any floating type will do."""
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not {tensor.device}")
    if tensor.dtype != dtype if dtype else not tensor.is_floating_point():
        raise ValueError(f"{name} must be {dtype or 'floating-point'}, not {tensor.dtype}")


def expect_rows(name: str, tensor: Tensor, dimensions: int | None = None) -> None:
    """Refuse a leading argument that is not made of floating-point rows of at least one element."""
    if tensor.dim() != (dimensions or max(tensor.dim(), 1)) or 0 in tensor.shape[1 if dimensions else -1 :]:
        form = f"{dimensions} dimensions, of which only the first may be empty" if dimensions else "a last dimension"
        raise ValueError(f"{name} must have {form}, not shape {tuple(tensor.shape)}")
    expect(name, tensor, tensor.shape, tensor.device)
