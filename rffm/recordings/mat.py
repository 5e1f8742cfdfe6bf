"""MATLAB files. Every complex vector in one is a recording."""

import dataclasses
from pathlib import Path

import numpy as np

from rffm.errors import RecordingError
from rffm.recordings import hdf5, limits, mat5, names
from rffm.recordings.datatype import Datatype, Given
from rffm.recordings.headerless import bare
from rffm.recordings.npy import is_vector
from rffm.recordings.recording import Capture, Origins, Recording
from rffm.recordings.storage import Extent, Scratch

ORIGIN = "MATLAB header"
Variables = dict[str, Recording | None]  # the complex ones; None for a matrix


def read_mat(path: Path, given: Given) -> list[Recording]:
    with limits.parsing("a MATLAB file"):  # the text at the start of the file does not tell the versions apart
        variables = _from_hdf5(path) if hdf5.is_hdf5(path) else _from_version_5(path)
    matrices = ", ".join(name for name, recording in variables.items() if recording is None)
    problem = f"nothing says which axis of {matrices} is time"
    recordings = [
        names.named(dataclasses.replace(recording, member=name, warnings=(f"{problem}: left out",) if matrices else ()))
        for name, recording in sorted(variables.items())
        if recording is not None
    ]
    if not recordings:
        raise RecordingError(
            f"{problem if matrices else 'it holds no complex vector'}. "
            "Save each capture as a variable of its own, such as x = complex(I, Q)"
        )
    return recordings


def _from_hdf5(path: Path) -> Variables:
    variables: Variables = {}
    with hdf5.open_hdf5(path) as file:
        for name, dataset in hdf5.datasets_of(file).items():
            dtype = dataset.dtype
            if dtype.names != ("real", "imag") or dataset.size < 2:
                continue
            component, variables[name] = dtype["real"], None
            if component.kind not in "iuf" or dtype != np.dtype([("real", component), ("imag", component)]):
                raise RecordingError(f"{name} has the type {dtype}. Save it as single or double")
            if is_vector(dataset.shape):
                length = int(dataset.size)
                storage, parsed = hdf5.storage_of(path, dataset, component, length), Datatype.of(component)
                variables[name] = Recording(path, "MATLAB", parsed, storage, (Capture(0, length),), Origins(ORIGIN))
    return variables


def _from_version_5(path: Path) -> Variables:
    """I and Q are stored apart there, and mostly compressed. So they are interleaved in a temporary file."""
    variables: Variables = {}
    for name, shape, pairs in mat5.complex_variables(path):
        if len(pairs) > 1:
            variables[name] = None
            if is_vector(shape):
                data = Extent(Scratch([pairs.data]), 0, pairs.nbytes)
                variables[name] = bare(path, "MATLAB", data, Datatype.of(pairs.dtype), ORIGIN)
    return variables
