"""Causal models of I/Q patches."""

from collections.abc import Callable

from rffm.config import Config
from rffm.models.base import CausalPatchModel, ModelOutput
from rffm.models.qwen3 import Qwen3CausalIQ
from rffm.models.tiny import TinyCausalIQ

__all__ = ["MODELS", "CausalPatchModel", "ModelOutput", "Qwen3CausalIQ", "TinyCausalIQ"]

MODELS: dict[str, Callable[[Config], CausalPatchModel]] = {
    "qwen3_causal_iq": Qwen3CausalIQ,
    "tiny_causal_iq": TinyCausalIQ,
}
