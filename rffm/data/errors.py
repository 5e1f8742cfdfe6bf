"""Errors of the classifier toolkit. Each is also the built-in error that a program written for rfml catches."""

from collections.abc import Collection
from itertools import islice
from numbers import Integral, Real

from rffm.errors import RffmError


class ArgumentError(RffmError, ValueError):
    """An argument has a value or a shape that cannot be used."""


class UnknownLabelError(RffmError, KeyError):
    """A label, or a class index, is not among an encoder's."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's puts the message in quotes


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ArgumentError(f"{name} must be a whole number of 1 or more, not {value!r}")


def check_share(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ArgumentError(f"{name} must be above 0 and below 1, not {value!r}")


def check_seed(seed: object) -> None:
    if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 2**64):
        raise ArgumentError(f"seed must be None, or a whole number from 0 to 2**64 - 1, not {seed!r}")


def listed(items: Collection[object], most: int = 30) -> str:
    """For a message."""
    return ", ".join(map(str, islice(items, most))) + (f" and {len(items) - most:,} more" if len(items) > most else "")
