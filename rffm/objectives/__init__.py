"""Objectives turn a model's hidden states into a loss."""

from collections.abc import Callable

import torch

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
    # Only ours are known to hold nothing beside their state_dict.
    if not initialize and model is Qwen3CausalIQ and objective is NextPatchPredictionTask:
        with torch.device("meta"):
            task = objective(model(config), config)
        return task.to_empty(device=device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return objective(model(config), config).to(device)
