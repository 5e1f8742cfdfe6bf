"""Every private API of torch that this project uses. Each has a test, so that a release which changes one shows it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers
from torch.utils import _pytree

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of every BatchNorm
any_requires_grad = torch._C._any_requires_grad  # of the tensors, and lists of them, among its arguments
assert_async = torch._assert_async  # on the device, with no host sync and no graph break
gpu_sleep = torch.cuda._sleep  # for so many cycles
is_batched = torch._C._functorch.is_legacy_batchedtensor  # as gradients are under `is_grads_batched`
_PLAIN = nn.Parameter, Tensor, torch._subclasses.FakeTensor


def is_traced() -> bool:
    """Whether `torch.export`, `torch.jit.trace` or `make_fx` is recording a graph that must stand without this package.

    `torch.compile` is not: it calls the kernels.
    """
    if torch.compiler.is_compiling():
        return torch.compiler._is_exporting_flag  # in some releases `is_exporting()` is true under any compile
    return torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is active, which only torch's own ops follow."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def has_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode`, such as the FLOP counter, watches each op."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_stock(module: nn.Module, *kinds: type[nn.Module], **settings: Any) -> bool:
    """Whether a kernel may read the module's parameters in place of calling it, and nothing could tell.

    It is exactly of one of these kinds, with these settings and plain parameters, and is neither hooked nor patched.
    """
    every = nn.modules.module
    if (
        type(module) not in kinds
        or "forward" in module.__dict__
        or (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)
        or (every._global_forward_hooks or every._global_forward_pre_hooks)
        or (every._global_backward_hooks or every._global_backward_pre_hooks)
    ):
        return False
    for name in settings:  # generators would take as long as all the rest
        if member(module, name) != settings[name]:
            return False
    for x in module._parameters.values():  # noqa: SIM110
        if not (x is None or is_plain(x)):
            return False
    return True


def member(module: nn.Module, name: str) -> Any:
    """`getattr`, which for a parameter or a submodule takes five times as long."""
    if name in module._parameters:
        return module._parameters[name]
    return module._modules[name] if name in module._modules else getattr(module, name)


def any_training(module: nn.Module) -> bool:
    """Whether any of `module.modules()` is in training mode, without the time that it takes to name each."""
    modules: list[Any] = [module]
    seen = {id(None)}  # a submodule may be None, or refer back to its parent
    for each in modules:
        if id(each) not in seen:
            if each.training:
                return True
            seen.add(id(each))
            modules += each._modules.values()
    return False


def is_plain(x: Tensor) -> bool:
    """Whether x is dense, and of no subclass with arithmetic of its own, as a quantized or sharded tensor is."""
    return type(x) in _PLAIN and x.layout == torch.strided


def has_gradient_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell learning-rate schedulers that the optimizer has stepped, though `.step()` was not called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def version_of(x: Tensor) -> int:
    """A count that rises with each in-place edit. Inference tensors keep none."""
    return 0 if x.is_inference() else x._version


def default_store() -> "torch.distributed.Store":
    """The store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def mark_static_address(x: Tensor) -> None:
    """Have CUDA graphs use x in place, and not a copy."""
    torch._dynamo.mark_static_address(x)


def compile_error() -> type[Exception]:
    """The base of the errors that `torch.compile` raises."""
    return torch._dynamo.exc.TorchDynamoException


def dynamo_config(**settings: Any) -> AbstractContextManager:
    """A context in which `torch.compile` traces with these settings."""
    return torch._dynamo.config.patch(settings)


@functools.cache
def register_inductor_fallback(op: Callable[..., Any]) -> None:
    """On meeting an op that it does not know, torch 2.11 writes out the whole ancestry of its arguments for a log line.
    That is exponential in the layers, and from four on it never ends."""
    if torch.__version__ < "2.14":
        from torch._inductor import lowering

        lowering.make_fallback(op, layout_constraint=lowering.constrain_to_fake_tensors, warn=False)
