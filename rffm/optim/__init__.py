"""Optimizers, and the checked step that drives them."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from rffm.config import Config, registered
from rffm.optim.adamw import AdamW, build_adamw
from rffm.optim.graph import Peers
from rffm.optim.memory import apply_plan, plan_memory
from rffm.optim.step import Step, StepResult
from rffm.runtime import Runtime

__all__ = ["OPTIMIZERS", "AdamW", "Step", "StepResult", "build_step"]

OPTIMIZERS: dict[str, Callable[[Iterable[nn.Parameter], Config], torch.optim.Optimizer]] = {"adamw": build_adamw}


def build_step(task: nn.Module, config: Config, peers: Peers | None = None) -> Step:
    """Return the configured optimizer and step, for a task that is already on its device."""
    optimizer = registered(OPTIMIZERS, config.optimizer.name, "optimizer.name")(task.parameters(), config)
    runtime = Runtime.of(config, next(task.parameters()).device)
    plan = plan_memory(task, runtime, peers.size if peers else 1)
    return Step(task, optimizer, apply_plan(plan, task, runtime), plan.micro_batch_tokens, peers)
