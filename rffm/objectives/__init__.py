"""Objectives turn a model's hidden states into a loss."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rffm.config import Config, registered
from rffm.models import MODELS, CausalPatchModel, Qwen3CausalIQ
from rffm.objectives.base import Task, TaskOutput
from rffm.objectives.next_patch import NextPatchPredictionTask
from rffm.runtime import Runtime

__all__ = ["OBJECTIVES", "NextPatchPredictionTask", "Task", "TaskOutput", "build_task"]

OBJECTIVES: dict[str, Callable[[CausalPatchModel, Config], Task]] = {"next_patch_prediction": NextPatchPredictionTask}


def build_task(config: Config, initialize: bool = True) -> Task:
    """The configured model and objective, on the configured device. The weights depend only on `config.seed`.

    A caller that loads all weights next may save the time of drawing them, with `initialize=False`.
    """
    model = registered(MODELS, config.model.name, "model.name")
    objective = registered(OBJECTIVES, config.objective.name, "objective.name")
    device = Runtime.of(config).device
    ours = model is Qwen3CausalIQ and objective is NextPatchPredictionTask  # others may draw what they do not store
    with torch.random.fork_rng(devices=[]), _NoDraws() if ours and not initialize else contextlib.nullcontext():
        torch.default_generator.manual_seed(config.seed)
        return objective(model(config), config).to(device)


class _NoDraws(TorchFunctionMode):
    """The meta device would do, but its ops run in Python, and take longer than a small model's draws."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0] if func is torch.Tensor.normal_ else func(*args, **kwargs or {})
