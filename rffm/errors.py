"""Every error that a user can cause."""

from typing import Literal

Stage = Literal["input", "parameters", "forward", "gradients", "update"]


class RffmError(Exception):
    """Its message names the cause. A command prints it without a traceback."""


class ConfigError(RffmError):
    """A configuration cannot be read, or asks for something impossible."""


class RecordingError(RffmError):
    """A recording cannot be read without guessing."""


class NonFiniteError(RffmError):
    """A step met NaN or infinity. Before the `update` stage, parameters and optimizer state are as they were."""

    def __init__(self, stage: Stage, tensor: str) -> None:
        super().__init__(stage, tensor)
        self.stage, self.tensor = stage, tensor

    def __str__(self) -> str:
        return f"the {self.stage} check found NaN or infinity in {self.tensor}"
