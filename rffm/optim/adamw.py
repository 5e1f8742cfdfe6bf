"""PyTorch's AdamW, with its state laid out for the fused update."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rffm.config import Config
from rffm.errors import RffmError
from rffm_kernels import adamw

STATE = ("exp_avg", "exp_avg_sq", "step")


class FusedUpdate(NamedTuple):
    """What one update needs of the optimizer. The settings are tensors, so changing them never recompiles."""

    state: dict[str, list[Tensor]]  # STATE, by parameter name
    settings: Tensor  # a row for each of those names
    max_norm: Tensor

    def apply(
        self, parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor], proceed: Tensor, backend: str
    ) -> tuple[list[str], Tensor, Tensor]:
        """Update the parameters that have a gradient. Returns their names, and the results of the `adamw` op."""
        names = [name for name in self.state if name in gradients]
        rows = [row for row, name in enumerate(self.state) if name in gradients]
        settings = self.settings if len(rows) == len(self.state) else self.settings[rows]
        means, squares, steps = ([self.state[name][i] for name in names] for i in range(len(STATE)))
        tensors = [parameters[name] for name in names], [gradients[name] for name in names], means, squares, steps
        return names, *adamw(*tensors, settings, self.max_norm, proceed, backend)


class AdamW(torch.optim.AdamW):
    """Its state exists from the start and is loaded in place, so the tensors that a step updates stay the same ones."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for parameter in param_group["params"]:
            self._state_of(parameter, param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ours = [self._state_of(parameter, group) for group in self.param_groups for parameter in group["params"]]
        super().load_state_dict(state_dict)
        parameters = [(parameter, group) for group in self.param_groups for parameter in group["params"]]
        for (parameter, group), kept in zip(parameters, ours, strict=True):
            for key, tensor, loaded in zip(STATE, kept, self._state_of(parameter, group), strict=True):
                self.state[parameter][key] = tensor.copy_(loaded)

    def fused(self, parameters: Mapping[str, Tensor], clip_norm: float | None) -> FusedUpdate | None:
        """The update as `param_groups` now describe it, or None where only `step()` can do all that they ask."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        state, rows = {}, []
        fusable = not (self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks)
        for group in self.param_groups:
            fusable &= group["decoupled_weight_decay"] and not (group["amsgrad"] or group["maximize"])
            row = [float(x) for x in (group["lr"], *group["betas"], group["eps"], group["weight_decay"])]
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise RffmError("the optimizer holds a parameter that the task no longer has; build a new step")
                tensors = self._state_of(parameter, group)
                if parameter.requires_grad:
                    state[names[id(parameter)]] = tensors
                    rows += row
                    fusable &= parameter.is_contiguous()
        if not (fusable and state):
            return None
        device = next(iter(parameters.values())).device
        settings, max_norm = (
            torch.tensor(x, dtype=torch.float64).to(device, non_blocking=True) for x in (rows, clip_norm or math.inf)
        )
        return FusedUpdate(state, settings.view(-1, 5), max_norm)

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> list[Tensor]:
        if not (state := self.state[parameter]):
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        if group["amsgrad"] and "max_exp_avg_sq" not in state:
            state["max_exp_avg_sq"] = torch.zeros_like(parameter)
        return [state[key] for key in STATE]


def build_adamw(parameters: Iterable[nn.Parameter], config: Config) -> AdamW:
    settings = config.optimizer
    settings.refuse("optimizer", "options")
    return AdamW(parameters, settings.learning_rate, settings.betas, settings.eps, settings.weight_decay, fused=True)
