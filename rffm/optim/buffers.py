"""A task's parameters, gradients and AdamW state, each in one flat buffer.

The tensors that users see are views of these buffers. One that is replaced, by `.data =`, `.to()` or a new optimizer
state, is copied in before the next step.
"""

import itertools
from collections.abc import Collection

import torch
from torch import Tensor, nn

from rffm.errors import RffmError
from rffm.optim.adamw import STATE, AdamW
from rffm_kernels import Layout
from rffm_kernels.flat import independent
from rffm_kernels.torch_internals import mark_static_address


class Buffers:
    def __init__(self, named: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> None:
        self._signature = _signature(named)
        dtypes = {x.dtype for x in named.values() if x.requires_grad} or {next(iter(named.values())).dtype}
        if len(dtypes) > 1 or next(iter(dtypes)).is_complex:
            raise RffmError(
                f"the parameters to train must share one real dtype, and have {', '.join(map(str, dtypes))}"
            )
        self.names = [name for name, x in named.items() if x.dtype in dtypes]
        self.parameters = [named[name] for name in self.names]
        self.others = {name: x for name, x in named.items() if x.dtype not in dtypes}  # frozen, and only checked

        self.layout = layout = Layout(self.parameters)
        self.weights, self.gradients = layout.zeros(), layout.zeros()
        self._weights, self._gradients = layout.views(self.weights), layout.views(self.gradients)
        self.state: tuple[Tensor, ...] = ()
        self._state: list[tuple[Tensor, ...]] = []
        if type(optimizer) is AdamW:
            self.state = layout.zeros(), layout.zeros(), torch.zeros(len(self.names), device=layout.device)
            steps = [independent(step) for step in self.state[2]]
            self._state = list(zip(*map(layout.views, self.state[:2]), steps, strict=True))
        self._places = [*self._weights, *self._gradients, *itertools.chain(*self._state)]
        self._addresses = [place.data_ptr() for place in self._places]
        for tensor in layout.owners, self.weights, self.gradients, *self.state:
            mark_static_address(tensor)  # a CUDA graph then updates it in place

    def is_current(self, named: dict[str, nn.Parameter]) -> bool:
        """False once the parameters have changed, or `share_memory_()` has moved a view out of its buffer."""
        return self._signature == _signature(named) and self._addresses == [place.data_ptr() for place in self._places]

    @torch.no_grad()
    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Copy in every parameter and state tensor that is not yet a view of its buffer."""
        for parameter, place in zip(self.parameters, self._weights, strict=True):
            if not parameter.is_set_to(place):
                if parameter.numel() and sum(x.data_ptr() == parameter.data_ptr() for x in self.parameters) > 1:
                    raise RffmError("two parameters share their memory; tie them by making them one nn.Parameter")
                parameter.data = place.copy_(parameter.clone())  # it may be another view of the same memory
        if not self.state:
            return
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for parameter, places in zip(self.parameters, self._state, strict=True):
            if id(parameter) in held:
                state = optimizer.state[parameter]
                for key, place in zip(STATE, places, strict=True):
                    if (found := state.get(key)) is not place:
                        state[key] = place.zero_() if found is None else place.copy_(found)

    def set_gradients(self, reached: Collection[int]) -> None:
        for i, (parameter, gradient) in enumerate(zip(self.parameters, self._gradients, strict=True)):
            parameter.grad = gradient if i in reached else None


def _signature(named: dict[str, nn.Parameter]) -> list[tuple]:
    return [(name, id(x), x.shape, x.dtype, x.device, x.requires_grad) for name, x in named.items()]
