"""What the ops share: registration in the `rffm` namespace, the link to autograd, and checks of arguments.

It does without `torch.library.custom_op`, whose wrappers take longer than a small kernel.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from rffm_kernels.backends import variant_for
from rffm_kernels.torch_internals import any_requires_grad, is_batched, is_traced, register_inductor_fallback
from rffm_kernels.variants import VARIANTS

Op = Callable[..., Any]
TorchOp = Any  # an overload in torch.ops, whose class is private
F = TypeVar("F", bound=Op)

_library = torch.library.Library("rffm", "FRAGMENT")


def public(mutates: Sequence[str] = (), name: str = "") -> Callable[[F], F]:
    """Register a function that checks its arguments and calls a back end as `torch.ops.rffm.NAME`.

    The function itself is left as it is. The compiler then traces it, and keys its caches by the variant that it chose.
    """

    def register(function: F) -> F:
        _library.define((name or function.__name__) + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name or function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


def launchers(variant: str) -> ModuleType:
    """Return the launchers of a variant's back end. They are imported late, since a back end may be missing."""
    if VARIANTS[variant].backend == "triton":
        import rffm_kernels.triton.launchers as found
    else:
        import rffm_kernels.cpu.launchers as found  # type: ignore[no-redef]
    return found


def kernel(launcher_of: Callable[[Any], Op], mutates: Sequence[str] = ()) -> Callable[[Op], TorchOp]:
    """Register a launch that is opaque to the compiler, from a function that only allocates its outputs.

    That function's last argument is the variant. `launcher_of` picks from that back end's `launchers`. The launcher
    gets the other arguments, contiguous, then the outputs to fill, and the Variant if it has tile configs.
    """

    def register(allocate: Op) -> TorchOp:
        @functools.cache
        def launcher(variant: str) -> Callable[..., None]:
            launch, tuned = launcher_of(launchers(variant)), VARIANTS[variant]
            return functools.partial(launch, variant=tuned) if tuned.tiles else launch

        @functools.wraps(allocate)
        def run(*args: Any) -> Any:
            outputs = allocate(*args)
            filled = outputs if isinstance(outputs, tuple) else (outputs,)
            with torch.cuda.device_of(filled[0][0] if isinstance(filled[0], list) else filled[0]):
                launcher(args[-1])(*map(_contiguous, args[:-1]), *filled)
            return outputs

        return opaque(run, allocate, mutates)

    return register


def opaque(function: Op, fake: Op, mutates: Sequence[str] = ()) -> TorchOp:
    """Register an op that the compiler calls as it is. `fake` gives the shapes of its outputs."""
    name, untraced = function.__name__, functools.cache(lambda: torch.compiler.disable(function))
    _library.define(name + torch.library.infer_schema(function, mutates_args=mutates), tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.rffm, name).default
    written = [i for i, argument in enumerate(inspect.signature(function).parameters) if argument in mutates]

    def run(*args: Any) -> Any:
        if torch.is_grad_enabled() and any_requires_grad(*args):  # torch would only warn, and leave it out
            raise RuntimeError(f"{op} has no derivative; the reference back end has")
        for i in written:
            torch.autograd.graph.increment_version(args[i])
        return (untraced() if "torch._dynamo" in sys.modules else function)(*args)  # no compiler, no need to hide

    def trace(*args: Any) -> Any:
        register_inductor_fallback(op)
        return fake(*args)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, trace, lib=_library)
    return op


def register_backward(forward: TorchOp, backward: Op, reference: Op | None = None, keep_output: bool = False) -> None:
    """Give a kernel its derivative. `forward` takes its tensors first, and then its options.

    `backward` gets the incoming gradients, those tensors, the output if it is kept, and the options. It returns the
    gradients of the leading tensors. `reference` takes forward's arguments but the variant, for second derivatives.
    """

    def save(ctx: Any, inputs: tuple, output: Any) -> None:
        tensors = [x for x in inputs if x is None or isinstance(x, Tensor)]
        ctx.save_for_backward(*tensors, *[output] * keep_output)
        ctx.options = inputs[len(tensors) :]

    def differentiate(ctx: Any, *douts: Tensor) -> tuple:
        saved, options = ctx.saved_tensors, ctx.options
        if reference and needs_reference(douts[0]):
            inputs = saved[:-1] if keep_output else saved
            found = reference_gradients(lambda *tensors: reference(*tensors, *options[:-1]), inputs, douts[0])
        else:
            found = backward(*douts, *saved, *options)
        gradients = [found] if isinstance(found, Tensor) else found
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    torch.library.register_autograd(forward, differentiate, setup_context=save)


def runs_in_cpp(op: str, backend: str, x: Tensor) -> bool:
    """Whether an op whose only kernel is C++ in float32 runs it. Anywhere else, torch's own kernels are as good."""
    return variant_for(op, backend, x) == "cpu" and x.dtype == torch.float32


def needs_reference(gradient: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched, which the kernels cannot follow."""
    return torch.is_grad_enabled() or is_batched(gradient)


def reference_gradients(
    function: Callable[..., Tensor | list[Tensor]], arguments: Sequence[Tensor | None], douts: Tensor | list[Tensor]
) -> list[Tensor | None]:
    """Return the gradient of each argument that wants one, by autograd through the reference `function`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Aliases, so that an argument which was computed from another does not count twice.
        aliases = [x if x is None else x.view_as(x) for x in arguments]
        wanted = [x for x in aliases if x is not None and x.requires_grad]
        found = iter(torch.autograd.grad(function(*aliases), wanted, douts, create_graph=create_graph))
    return [next(found) if x is not None and x.requires_grad else None for x in aliases]


def _copy(x: Tensor) -> Tensor:
    return x.clone()


_opaque_copy = opaque(_copy, torch.empty_like)


def computed_once(x: Tensor) -> Tensor:
    """Return a constant that every layer takes, hidden from the compiler, which would recompute it for each."""
    return _opaque_copy(x) if torch.compiler.is_compiling() and not is_traced() else x


def _contiguous(value: Any) -> Any:
    if isinstance(value, list):
        return [tensor.contiguous() for tensor in value]
    return value.contiguous() if isinstance(value, Tensor) else value


def expect(
    name: str, tensor: Tensor, shape: Sequence[int], device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Refuse an argument that a kernel would misread. With no `dtype`, any floating-point one will do."""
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
