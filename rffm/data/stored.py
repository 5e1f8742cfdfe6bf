"""A column of I or Q whose samples stay in their files.

It holds only where each row's window lies, so it follows its rows through whatever pandas does to a frame.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, ExtensionScalarOpsMixin, take  # type: ignore[attr-defined]
from pandas.api.indexers import check_array_indexer
from pandas.api.types import is_integer

from rffm.errors import ArgumentError
from rffm.recordings import Recording
from rffm.recordings.gathering import gather

MISSING = -1
BLOCK_SAMPLES = 1 << 19  # read at a time, since decoding makes copies


def cells(rows: np.ndarray) -> np.ndarray:
    """(N, T) to a column of N arrays, each a view of its row."""
    return np.fromiter(rows, object, len(rows))


class StoredDtype(ExtensionDtype):
    type = np.ndarray
    _metadata = ("rail", "length")

    def __init__(self, rail: int, length: int) -> None:
        self.rail, self.length = rail, length  # rail 0 is I, and 1 is Q

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"stored[{'IQ'[self.rail]}, {self.length}]"

    @classmethod
    def construct_array_type(cls) -> Any:
        return Stored


class Stored(ExtensionScalarOpsMixin, ExtensionArray):
    """Row i is the window of `recordings[sources[i]]` from sample `starts[i]` on. It cannot be changed in place."""

    def __init__(
        self, dtype: StoredDtype, recordings: Sequence[Recording], sources: np.ndarray, starts: np.ndarray
    ) -> None:
        self._dtype, self.recordings, self.sources, self.starts = dtype, recordings, sources, starts

    def windows(self) -> np.ndarray:
        """Both rails, (N, 2, T) float32."""
        if self.isna().any():
            raise ArgumentError("some rows have no samples in I and Q. Drop them")
        length, order = self.dtype.length, np.lexsort((self.starts, self.sources))  # neighbours are read at once
        x, step = np.empty((len(self), 2, length), np.float32), max(1, BLOCK_SAMPLES // length)
        for rows in np.split(order, range(step, len(self), step)):
            x[rows] = gather(self.recordings, self.sources[rows], self.starts[rows], length).transpose(0, 2, 1)
        return x

    def pairs_with(self, other: object) -> bool:
        """Whether these are I, and `other` is Q of the same windows."""
        return (
            isinstance(other, Stored)
            and (self.dtype.rail, other.dtype) == (0, StoredDtype(1, self.dtype.length))
            and np.array_equal(self.sources, other.sources)
            and np.array_equal(self.starts, other.starts)
            and all(self.recordings[i] is other.recordings[i] for i in np.unique(self.sources).tolist())
        )

    # The rest is the interface of an ExtensionArray.

    @property
    def dtype(self) -> StoredDtype:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return self.sources.nbytes + self.starts.nbytes

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, key: Any) -> Any:
        if is_integer(key):
            return np.asarray(self[[key]])[0]
        key = check_array_indexer(self, key)
        return type(self)(self.dtype, self.recordings, self.sources[key], self.starts[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ArgumentError("these samples are in files. Replace the whole column, or edit `data.in_memory()`")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        column, present = np.full(len(self), np.nan, object), ~self.isna()
        rows = np.ascontiguousarray(self[present].windows()[:, self.dtype.rail])
        rows.flags.writeable = False  # an edit would be lost
        column[present] = cells(rows)
        return column

    def __neg__(self) -> np.ndarray:
        return -np.asarray(self)

    def __eq__(self, other: Any) -> np.ndarray:  # type: ignore[override]
        others: Any = np.asarray(other) if isinstance(other, Stored) else [other] * len(self)
        return np.fromiter(map(np.array_equal, np.asarray(self), others), bool, len(self))

    def isna(self) -> np.ndarray:
        return self.sources == MISSING

    def copy(self) -> Self:
        return self[:]

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:  # type: ignore[override]
        sources, starts = (
            np.asarray(take(part, indices, allow_fill=allow_fill, fill_value=MISSING))
            for part in (self.sources, self.starts)
        )
        return type(self)(self.dtype, self.recordings, sources, starts)

    def map(self, mapper: Any, na_action: Any = None) -> Any:
        return pd.Series(np.asarray(self)).map(mapper, na_action).to_numpy()

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        numbers: dict[Recording, int] = {}
        sources = []
        for part in to_concat:
            renumbered = [numbers.setdefault(recording, len(numbers)) for recording in part.recordings]
            sources.append(np.array([*renumbered, MISSING])[part.sources])
        starts = np.concatenate([part.starts for part in to_concat])
        return cls(to_concat[0].dtype, tuple(numbers), np.concatenate(sources), starts)

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        if not isinstance(scalars, cls):
            raise TypeError("values in memory cannot become stored samples")
        return scalars

    @classmethod
    def _create_arithmetic_method(cls, op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda self, other: op(np.asarray(self), np.asarray(other) if isinstance(other, cls) else other)


Stored._add_arithmetic_ops()  # type: ignore[attr-defined]
