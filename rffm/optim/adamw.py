"""PyTorch's AdamW, and the flat buffers that its fused update works on: parameters, gradients and state.

The tensors that users see are views of these buffers. One that is replaced, by `.data =`, `.to()` or a new optimizer
state, is copied in before the next step.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rffm.config import Config
from rffm.errors import RffmError, listed
from rffm_kernels import Layout
from rffm_kernels.layouts import independent
from rffm_kernels.torch_internals import has_step_hooks, mark_static_address

STATE = ("exp_avg", "exp_avg_sq", "step")


class AdamW(torch.optim.AdamW):
    """Loads a state into the tensors that it already has, which are views of a step's flat buffers."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        before = dict(self.state)
        super().load_state_dict(state_dict)
        for parameter, kept in before.items():
            loaded = self.state[parameter]
            for key in kept.keys() & STATE:
                loaded[key] = kept[key].copy_(loaded[key]) if key in loaded else kept[key].zero_()


def settings_of(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> Tensor | None:
    """Return each parameter's row for `rffm_kernels.adamw`, or None where only `.step()` does all that is asked."""
    if type(optimizer) is not AdamW:
        return None
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["amsgrad"] else ():  # step() expects a complete state, or none
            if (state := optimizer.state[parameter]) and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = torch.zeros_like(parameter)
    if has_step_hooks(optimizer):
        return None
    rows = [[0.0] * 6]  # for a parameter that is frozen, or in no group
    row_of: dict[int, int] = {}
    for group in optimizer.param_groups:
        if group["amsgrad"] or group["maximize"] or not group["decoupled_weight_decay"]:
            return None
        row_of |= {id(parameter): len(rows) for parameter in group["params"] if parameter.requires_grad}
        rows.append([float(x) for x in (1, group["lr"], *group["betas"], group["eps"], group["weight_decay"])])
    picks = [row_of.pop(id(parameter), 0) for parameter in parameters]
    if row_of:
        raise RffmError("the optimizer holds a parameter that the task no longer has; build a new step")
    return torch.tensor(rows, dtype=torch.float64)[picks]


def build_adamw(parameters: Iterable[nn.Parameter], config: Config) -> AdamW:
    settings = config.optimizer
    settings.refuse("optimizer", "options")
    return AdamW(parameters, settings.learning_rate, settings.betas, settings.eps, settings.weight_decay, fused=True)


class Buffers:
    def __init__(self, named: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> None:
        self._signature = _signature(named)
        dtypes = {x.dtype for x in named.values() if x.requires_grad} or {next(iter(named.values())).dtype}
        if len(dtypes) > 1 or next(iter(dtypes)).is_complex:
            raise RffmError(f"the parameters to train must share one real dtype, and have {listed(dtypes)}")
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
