"""Errors of the classifier toolkit. Each is also the built-in error that a program written for rfml catches."""

from rffm.errors import RffmError


class ArgumentError(RffmError, ValueError):
    """An argument has a value or a shape that cannot be used."""


class UnknownLabelError(RffmError, KeyError):
    """A label, or a class index, is not among an encoder's."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's puts the message in quotes
