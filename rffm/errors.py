"""Every error that a user can cause."""

import contextlib
import re
from collections.abc import Collection, Iterator
from itertools import islice
from numbers import Integral, Real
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


# Each of these is also the built-in error that a program written for rfml catches.


class ArgumentError(RffmError, ValueError):
    """An argument has a value or a shape that cannot be used."""


class UnknownLabelError(RffmError, KeyError):
    """A label, or a class index, is not among an encoder's."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's puts the message in quotes


class InputError(ArgumentError, RuntimeError):
    """A model was given something other than a batch of its examples."""


class WeightsError(RffmError, RuntimeError):
    """Weights cannot be saved or loaded. The model and the file are as they were."""


class WeightsNotFoundError(WeightsError, FileNotFoundError):
    """There is no such file of weights."""


@contextlib.contextmanager
def out_of_memory_named(advice: str) -> Iterator[None]:
    """Turn a failed allocation into an RffmError. On a CPU, torch raises a plain RuntimeError for it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not re.search("MemoryError|DefaultCPUAllocator|allocate memory", f"{type(error)} {error}"):
            raise
        raise RffmError(f"out of memory: {advice}") from error


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ArgumentError(f"{name} must be a whole number of 1 or more, not {value!r}")


def check_fraction(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ArgumentError(f"{name} must be above 0 and below 1, not {value!r}")


def check_seed(seed: object) -> None:
    if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 2**64):
        raise ArgumentError(f"seed must be None, or a whole number from 0 to 2**64 - 1, not {seed!r}")


def listed(items: Collection[object], most: int = 30) -> str:
    """Return the first items with commas between them, and the number of the rest."""
    return ", ".join(map(str, islice(items, most))) + (f" and {len(items) - most:,} more" if len(items) > most else "")
