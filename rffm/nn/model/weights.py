"""rfml's file of weights: a bare state_dict in `torch.save`'s format."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from rffm.errors import RffmError, WeightsError, WeightsNotFoundError
from rffm.files import atomically

File = str | os.PathLike[str] | BinaryIO


def save_weights(module: nn.Module, file: File) -> None:
    """A path keeps what it held until the new file is whole and on disk."""
    if not isinstance(file, str | os.PathLike):
        return torch.save(module.state_dict(), file)
    path = Path(os.path.realpath(file))
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110
        raise WeightsError(f"{file} could not be written: it is not a regular file")
    try:
        with atomically(path) as partial, partial.open("wb") as stream:
            torch.save(module.state_dict(), stream)
            mode = (path if path.exists() else partial).stat().st_mode
    except RffmError as error:
        raise WeightsError(error) from error
    except RuntimeError as error:  # torch's, for a full disk
        raise WeightsError(f"{file} could not be written: {error}") from error
    path.chmod(mode)  # the old file's, or else the umask's


def load_weights(module: nn.Module, file: File, map_location: Any) -> None:
    """Load all of the weights or none. Nothing in the file is executed."""
    name = file if isinstance(file, str | os.PathLike) else "the saved state"
    try:
        weights = torch.load(file, map_location, weights_only=True)
    except FileNotFoundError as error:
        raise WeightsNotFoundError(f"{name} does not exist") from error
    except pickle.UnpicklingError as error:  # torch's message advises running the file's code
        raise WeightsError(f"{name} holds something other than weights, so it was not loaded") from error
    except Exception as error:  # damaged bytes raise nearly any type
        raise WeightsError(f"{name} could not be read as weights: {str(error) or 'it ends early'}") from error
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise WeightsError(f"{name} holds a {type(weights).__name__} that is no state_dict")
    before = {key: x.clone() if torch.is_tensor(x) else x for key, x in module.state_dict().items()}
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:  # by now it has copied every entry that fits
        module.load_state_dict(before)
        raise WeightsError(f"{name} does not fit this model: {error}") from error
