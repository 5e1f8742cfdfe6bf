"""Errors of the models. Each is also the built-in error that a program written for rfml catches."""

from rffm.data.errors import ArgumentError
from rffm.errors import RffmError


class InputError(ArgumentError, RuntimeError):
    """A model was given something other than a batch of its examples."""


class WeightsError(RffmError, RuntimeError):
    """Weights cannot be saved or loaded. The model and the file are as they were."""


class WeightsNotFoundError(WeightsError, FileNotFoundError):
    """There is no such file of weights."""
