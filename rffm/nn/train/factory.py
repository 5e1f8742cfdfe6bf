"""A trainer, by its name."""

import inspect
from collections.abc import Callable
from typing import Any

from rffm.errors import ArgumentError, listed
from rffm.nn.train.base import TrainingStrategy
from rffm.nn.train.standard import StandardTrainingStrategy

STRATEGIES: dict[str, Callable[..., TrainingStrategy]] = {"standard": StandardTrainingStrategy}


def build_trainer(
    strategy: str,
    lr: float = 0.001,
    max_epochs: int = 50,
    patience: int = 5,
    batch_size: int = 512,
    gpu: bool = True,
    **kwargs: Any,
) -> TrainingStrategy:
    """The name may be in any case. Further keywords, such as `seed`, go to the strategy."""
    if (name := str(strategy).lower()) not in STRATEGIES:
        lack = "rffm has no adversarial training" if name == "adversarial" else f"there is no strategy {strategy!r}"
        raise ArgumentError(f"{lack}. The strategies are: {listed(STRATEGIES)}")
    arguments = {
        "lr": lr,
        "max_epochs": max_epochs,
        "patience": patience,
        "batch_size": batch_size,
        "gpu": gpu,
    } | kwargs
    try:
        inspect.signature(STRATEGIES[name]).bind(**arguments)
    except TypeError as error:
        raise ArgumentError(f"the {name} strategy {error}") from error
    return STRATEGIES[name](**arguments)
