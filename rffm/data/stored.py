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

from rffm.data.reading import read
from rffm.data.segments import Segments
from rffm.errors import ArgumentError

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
    """One rail of the windows in `segments`, where a length of 0 is a missing row. It cannot be changed in place."""

    def __init__(self, dtype: StoredDtype, segments: Segments) -> None:
        self._dtype, self.segments = dtype, segments

    def windows(self) -> np.ndarray:
        """Return both rails, (N, 2, T) float32."""
        if self.isna().any():
            raise ArgumentError("some rows have no samples in I and Q. Drop them")
        length, order = self.dtype.length, np.lexsort((self.segments.start, self.segments.source))  # as in the files
        x, step = np.empty((len(self), 2, length), np.float32), max(1, BLOCK_SAMPLES // length)
        for rows in np.split(order, range(step, len(self), step)):
            x[rows] = read(self.segments[rows], length).transpose(0, 2, 1)
        return x

    def pairs_with(self, other: object) -> bool:
        """Return whether these are I, and `other` is Q of the same windows."""
        if not isinstance(other, Stored) or (self.dtype.rail, other.dtype) != (0, StoredDtype(1, self.dtype.length)):
            return False
        i, q = self.segments, other.segments
        same = all(map(np.array_equal, i.columns, q.columns))
        return same and all(i.recordings[source] is q.recordings[source] for source in np.unique(i.source).tolist())

    # The rest is the interface of an ExtensionArray.

    @property
    def dtype(self) -> StoredDtype:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.segments.columns)

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, key: Any) -> Any:
        if is_integer(key):
            return np.asarray(self[[key]])[0]
        return type(self)(self.dtype, self.segments[check_array_indexer(self, key)])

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
        return self.segments.length == 0

    def copy(self) -> Self:
        return self[:]

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:  # type: ignore[override]
        taken = self.segments.map(lambda column: np.asarray(take(column, indices, allow_fill=allow_fill, fill_value=0)))
        return type(self)(self.dtype, taken)

    def map(self, mapper: Any, na_action: Any = None) -> Any:
        return pd.Series(np.asarray(self)).map(mapper, na_action).to_numpy()

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        return cls(to_concat[0].dtype, Segments.concat([part.segments for part in to_concat]))

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        if not isinstance(scalars, cls):
            raise TypeError("values in memory cannot become stored samples")
        return scalars

    @classmethod
    def _create_arithmetic_method(cls, op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda self, other: op(np.asarray(self), np.asarray(other) if isinstance(other, cls) else other)


Stored._add_arithmetic_ops()  # type: ignore[attr-defined]
