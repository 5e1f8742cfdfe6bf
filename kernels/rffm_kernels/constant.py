"""A module of its own, since the decorator imports the compiler, which an eager op should not wait for."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def call_while_tracing(function: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Call the function once, as `torch.compile` traces, and make its result a constant of the graph."""
    return function(*args, **kwargs)
