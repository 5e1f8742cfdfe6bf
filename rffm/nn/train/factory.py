"""A trainer, by its name."""

import inspect
from typing import Any

from rffm.errors import ArgumentError
from rffm.nn.train.standard import StandardTrainingStrategy


def build_trainer(strategy: str, *args: Any, **kwargs: Any) -> StandardTrainingStrategy:
    """Return the strategy of this name, in any case. The other arguments are those of StandardTrainingStrategy."""
    if (name := str(strategy).lower()) != "standard":
        lack = "rffm has no adversarial training" if name == "adversarial" else f"there is no strategy {strategy!r}"
        raise ArgumentError(f"{lack}. The strategies are: standard")
    try:
        inspect.signature(StandardTrainingStrategy).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"the standard strategy {error}") from error
    return StandardTrainingStrategy(*args, **kwargs)
