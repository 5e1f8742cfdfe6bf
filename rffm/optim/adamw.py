"""PyTorch's AdamW, ready for the fused update."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rffm.config import Config
from rffm.errors import RffmError
from rffm_kernels.torch_internals import has_step_hooks

STATE = ("exp_avg", "exp_avg_sq", "step")


class AdamW(torch.optim.AdamW):
    """It loads a state into the tensors that it already has, which are views of a step's flat buffers."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        before = dict(self.state)
        super().load_state_dict(state_dict)
        for parameter, kept in before.items():
            loaded = self.state[parameter]
            for key in kept.keys() & STATE:
                loaded[key] = kept[key].copy_(loaded[key]) if key in loaded else kept[key].zero_()


def settings_of(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> Tensor | None:
    """Each parameter's row for `rffm_kernels.adamw`, or None where only `.step()` does all that is asked."""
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
