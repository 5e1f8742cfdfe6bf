"""Labelled examples, as a table with a row for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import TensorDataset

from rffm.data.columns import (
    LABEL,
    MODULATION,
    ORIGIN,
    RAILS,
    RECORDING,
    by_position,
    check_names,
    codes_of,
    column_of,
    origins_of,
)
from rffm.data.encoder import Encoder
from rffm.data.split import split_rows
from rffm.data.stored import Stored, cells
from rffm.errors import ArgumentError, NonFiniteError, check_fraction, check_seed

Mask = pd.Series | np.ndarray | Sequence[bool]  # True keeps a row
BLOCK_ROWS = 4096


class Dataset:
    """The columns "I" and "Q" of `df` hold a 1-D array in each row, and the others hold metadata.

    Nothing is cached: every method reads the frame as it is now.
    """

    HDF_KEY = "Dataset"

    def __init__(self, df: pd.DataFrame, metadata: Mapping[Any, Any] | None = None) -> None:
        if not isinstance(df, pd.DataFrame) or not set(RAILS) <= set(df.columns):
            raise ArgumentError('a Dataset needs a DataFrame with the columns "I" and "Q"')
        self._df = df
        self._notes = {key: value for key, value in (metadata or {}).items() if key not in df.columns}

    @classmethod
    def from_numpy(cls, x: ArrayLike, /, **columns: Any) -> "Dataset":
        """Return a Dataset of complex samples (N, T), or of real ones (N, 2, T), (N, 1, 2, T) or (N, T, 2).

        They are not copied. A column has one value, or N in order.
        """
        x = np.asarray(x)
        if x.ndim == 2 and x.dtype.kind == "c":
            i, q = x.real, x.imag
        elif x.dtype.kind in "iuf" and x.shape[1:-1] in ((2,), (1, 2)):
            i, q = np.moveaxis(x[:, 0] if x.ndim == 4 else x, 1, 0)
        elif x.dtype.kind in "iuf" and x.shape[2:] == (2,):
            i, q = np.moveaxis(x, 2, 0)
        else:
            raise ArgumentError(
                "the samples must be complex, of shape (N, T), or real, of shape (N, 2, T) or (N, T, 2), "
                f"and not {x.dtype} of {x.shape}"
            )
        check_names(columns)
        columns = {name: by_position(name, values, len(x)) for name, values in columns.items()}
        return cls(pd.DataFrame({"I": cells(i), "Q": cells(q)} | columns))

    @property
    def df(self) -> pd.DataFrame:
        return self._df

    @property
    def columns(self) -> list[str]:
        return list(self._df.columns)

    @property
    def metadata(self) -> dict[Any, Any]:
        """The set of values in each column, and whatever else was given as metadata."""
        names = self._df.columns.drop(RAILS)
        return self._notes | {name: set(column_of(self._df, name).drop_duplicates()) for name in names}

    @property
    def input_samples(self) -> int:
        return self._samples(self.positions()[:1]).shape[-1]

    def __len__(self) -> int:
        return len(self._df)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} examples, columns {self.columns})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dataset):
            return NotImplemented
        if self.columns != other.columns or not self._df.index.equals(other.df.index):
            return False
        for name in self._df.columns.drop(RAILS):
            if not column_of(self._df, name).astype(object).equals(column_of(other.df, name).astype(object)):
                return False
        pairs = ((self._samples(block), other._samples(block)) for block in self._blocks())
        return all(a.shape == b.shape and np.allclose(a, b, equal_nan=True) for a, b in pairs)

    def __add__(self, other: "Dataset") -> "Dataset":
        """Return the rows of both, with the columns that both have. Their origins are kept, for splitting."""
        if not isinstance(other, Dataset):
            return NotImplemented
        if len(self) and len(other) and self.input_samples != other.input_samples:
            raise ArgumentError(f"examples of {self.input_samples} and {other.input_samples} samples cannot be joined")
        frames = self._df, other.df
        kept = {*self.columns} & {*other.columns} | {*(ORIGIN if any(RECORDING in df for df in frames) else ())}
        return Dataset(pd.concat(df.loc[:, df.columns.isin(kept)] for df in frames), other._notes | self._notes)

    def positions(self, mask: Mask | None = None) -> np.ndarray:
        """Return the positions where `mask` is True. A Series is matched by its index, and all else by position."""
        if not len(self):
            raise ArgumentError("the dataset has no examples")
        if mask is None:
            return np.arange(len(self))
        if isinstance(mask, pd.Series) and not mask.index.equals(self._df.index):
            if not mask.index.is_unique or not self._df.index.isin(mask.index).all():
                raise ArgumentError("the mask's index does not match the rows. Make it from this dataset's own `df`")
            mask = mask.reindex(self._df.index)
        keep = np.asarray(mask.fillna(False) if isinstance(mask, pd.Series) and mask.dtype == "boolean" else mask)
        if keep.shape != (len(self),) or pd.api.types.infer_dtype(keep) != "boolean":
            found = f"{keep.dtype} {keep.shape}"
            raise ArgumentError(f"a mask needs True or False for each of {len(self):,} rows, not {found}")
        if not keep.any():
            raise ArgumentError("the mask selects no examples. True keeps a row")
        return np.flatnonzero(keep)

    def select(self, rows: Mask | Sequence[int] | None) -> "Dataset":
        """Return the rows of a mask, or those at the given positions, with their index labels."""
        if rows is None:
            return self
        if not (picked := np.asarray(rows)).size:
            raise ArgumentError("the selection has no examples")
        if picked.dtype.kind not in "iu":
            picked = self.positions(rows)  # type: ignore[arg-type]
        elif picked.ndim != 1 or not -len(self) <= picked.min() <= picked.max() < len(self):
            raise ArgumentError(f"positions must be a list of numbers below {len(self):,}, the number of examples")
        return Dataset(self._df.take(picked), self._notes)

    def split(
        self,
        frac: float = 0.3,
        on: str | Sequence[str] | None = None,
        mask: Mask | None = None,
        seed: int | None = None,
    ) -> tuple["Dataset", "Dataset"]:
        """Return two shuffled sets, of which the second has `frac` of each combination of values in the columns `on`.

        Rows from one recording, or its copies, stay together. Without a seed, NumPy's global generator gives one.
        """
        check_fraction("frac", frac)
        check_seed(seed)
        data, columns = self.select(self.positions(mask)), [on] if isinstance(on, str) else [] if on is None else [*on]
        generator = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
        df, window = data.df, data.input_samples
        label = [name for name in (LABEL, MODULATION) if name in df.columns][:1] or columns
        classes, origins = codes_of(df, label), origins_of(df, window) if RECORDING in df.columns else None
        names = column_of(df, label[0]).array if label else np.broadcast_to("the data", len(df))
        strata = classes if origins and not columns else codes_of(df, columns)
        rest, part = map(np.flatnonzero, split_rows(strata, classes, names, origins, window, frac, generator))
        if not len(rest) or not len(part):
            raise ArgumentError(f"{len(df):,} examples are too few to split: no class has two that share no samples")
        return data.select(generator.permutation(rest)), data.select(generator.permutation(part))

    def signals(self, rows: np.ndarray | Tensor | Sequence[int] | slice) -> Tensor:
        """Return the examples at these positions: (n, 1, 2, T) float32, all finite."""
        rows = rows if isinstance(rows, slice) else np.asarray(rows)
        with np.errstate(over="ignore"):
            x = self._samples(rows).astype(np.float32, copy=False)
        if not (finite := np.isfinite(x).all(axis=(1, 2))).all():
            raise NonFiniteError("input", f"the example with index {self._df.index[rows][int(finite.argmin())]}")
        return torch.from_numpy(x).unsqueeze(1)

    def labels(self, le: Encoder) -> np.ndarray:
        """Return each row's class index: (N,) int64."""
        codes, values = pd.factorize(column_of(self._df, le.label_name), use_na_sentinel=False)
        return np.array(le.encode(values), np.int64)[codes]

    def as_numpy(self, le: Encoder, mask: Mask | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return samples (N, 1, 2, T) in the dtype that they have in the frame, and class indices (N, 1)."""
        data = self.select(self.positions(mask))
        return data._samples(slice(None))[:, None], data.labels(le)[:, None]

    def as_torch(self, le: Encoder, mask: Mask | None = None) -> TensorDataset:
        """Return samples (N, 1, 2, T) as float32, and class indices (N,), all in memory."""
        data = self.select(self.positions(mask))
        return TensorDataset(data.signals(slice(None)), torch.from_numpy(data.labels(le)))

    def in_memory(self) -> "Dataset":
        """Return a copy that holds its own samples, which can then be edited in place."""
        blocks = [self._samples(block) for block in self._blocks()]
        rails = {rail: np.concatenate([cells(x[:, i]) for x in blocks]) for i, rail in enumerate(RAILS) if blocks}
        return Dataset(self._df.assign(**rails), self._notes)

    def get_examples_per_class(self, label: str = MODULATION) -> dict[Any, int]:
        counts = column_of(self._df, label).value_counts(sort=False, dropna=False)
        return counts[counts > 0].to_dict()  # a Categorical lists values that no row has

    def is_balanced(self, label: str = MODULATION, margin: int = 0) -> bool:
        """Whether every class is within `margin` examples of the mean."""
        counts = self.get_examples_per_class(label).values()
        return all(abs(count - len(self) / len(counts)) <= margin for count in counts)

    def _blocks(self) -> list[slice]:
        return [slice(first, first + BLOCK_ROWS) for first in range(0, len(self), BLOCK_ROWS)]

    def _samples(self, rows: Any) -> np.ndarray:
        """Return (n, 2, T), contiguous, and never a view of the frame's."""
        i, q = (self._df[rail].array[rows] for rail in RAILS)
        if isinstance(i, Stored) and i.pairs_with(q):
            return i.windows()
        try:
            x = np.array(np.stack([np.asarray(i), np.asarray(q)], axis=1).ravel().tolist())
        except ValueError as error:
            raise ArgumentError("the arrays in the columns I and Q must all have the same length") from error
        if x.ndim != 2 or x.dtype.kind not in "iuf" or not x.size:
            raise ArgumentError("there must be one or more rows, with a real 1-D array in each of the columns I and Q")
        return x.reshape(len(i), 2, -1)
