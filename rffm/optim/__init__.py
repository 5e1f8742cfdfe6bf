"""Optimizers, and the checked step that drives them."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from rffm.config import Config, registered
from rffm.optim.adamw import AdamW, build_adamw
from rffm.optim.graph import Peers
from rffm.optim.memory import tokens_that_fit
from rffm.optim.step import Step, StepResult
from rffm.runtime import Runtime

__all__ = ["OPTIMIZERS", "AdamW", "Step", "StepResult", "build_step"]

OPTIMIZERS: dict[str, Callable[[Iterable[nn.Parameter], Config], torch.optim.Optimizer]] = {"adamw": build_adamw}


def build_step(task: nn.Module, config: Config, peers: Peers | None = None) -> Step:
    """The configured optimizer and step, for a task that is already on its device."""
    optimizer = registered(OPTIMIZERS, config.optimizer.name, "optimizer.name")(task.parameters(), config)
    runtime = Runtime.of(config, next(task.parameters()).device)
    tokens = config.train.micro_batch_tokens
    return Step(task, optimizer, runtime, tokens_that_fit(task, runtime) if tokens == "auto" else tokens, peers)
