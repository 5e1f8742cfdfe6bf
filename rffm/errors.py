"""Every error that a user can cause."""

from typing import Literal

Stage = Literal["input", "parameters", "forward", "gradients", "update"]


class RffmError(Exception):
    """Its message names the cause. A command prints it without a traceback."""

    echo = False  # rank 0 raises it too, so this rank need not print it


class ConfigError(RffmError):
    """A configuration cannot be read, or asks for something impossible."""


class RecordingError(RffmError):
    """A recording cannot be read without guessing."""


class DamagedError(RffmError):
    """A stored file is cut short, or is not as it was written."""


class LostRankError(RffmError):
    """Another rank has died, or does not answer."""


class NonFiniteError(RffmError):
    """A step met NaN or infinity. Before the `update` stage, parameters and optimizer state are as they were."""

    def __init__(self, stage: Stage, tensor: str) -> None:
        super().__init__(stage, tensor)
        self.stage, self.tensor = stage, tensor
        self.detail = ""  # a run adds the step, and where its failure artifact is

    def __str__(self) -> str:
        return f"the {self.stage} check found NaN or infinity in {self.tensor}{self.detail}"


class Interrupted(SystemExit):
    """A run has saved and stopped on a signal. Its code is 128 plus the signal's number, as a shell's would be."""
