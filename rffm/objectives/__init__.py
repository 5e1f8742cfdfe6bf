"""Objectives turn a model's hidden states into a loss."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rffm.config import Config, registered
from rffm.models import MODELS, CausalPatchModel, Qwen3CausalIQ
from rffm.objectives.pretraining import ContrastiveTask, NextPatchPredictionTask, Task, TaskOutput
from rffm.runtime import Runtime

__all__ = ["OBJECTIVES", "NextPatchPredictionTask", "Task", "TaskOutput", "build_model", "build_task"]

OBJECTIVES: dict[str, Callable[[CausalPatchModel, Config], Task]] = {
    "next_patch_prediction": NextPatchPredictionTask,
    "contrastive": ContrastiveTask,
}


def build_task(config: Config, initialize: bool = True) -> Task:
    """Return the configured model and objective, on the configured device. The weights depend only on `config.seed`.

    A caller that loads all weights next may save the time of drawing them, with `initialize=False`.
    """
    model = registered(MODELS, config.model.name, "model.name")
    objective = registered(OBJECTIVES, config.objective.name, "objective.name")
    ours = objective in (NextPatchPredictionTask, ContrastiveTask)
    with _drawing(config, initialize or not ours):
        return objective(model(config), config).to(Runtime.of(config).device)


def build_model(config: Config, initialize: bool = True) -> CausalPatchModel:
    """Return the model without its objective, which need not be registered."""
    with _drawing(config, initialize):
        return registered(MODELS, config.model.name, "model.name")(config).to(Runtime.of(config).device)


@contextlib.contextmanager
def _drawing(config: Config, initialize: bool) -> Iterator[None]:
    skip = not initialize and MODELS.get(config.model.name) is Qwen3CausalIQ  # others may draw what they do not store
    with torch.random.fork_rng(devices=[]), _NoDraws() if skip else contextlib.nullcontext():
        torch.default_generator.manual_seed(config.seed)
        yield


class _NoDraws(TorchFunctionMode):
    """Skips `normal_`. The meta device would do, but its ops run in Python, and cost more than small draws."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0] if func is torch.Tensor.normal_ else func(*args, **kwargs or {})
