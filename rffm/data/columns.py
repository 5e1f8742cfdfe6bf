"""The columns that mean something to rffm."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from rffm.data.split import Origins
from rffm.errors import ArgumentError, listed

RAILS = ["I", "Q"]
MODULATION, LABEL, SNR = "Modulation", "Label", "SNR"
FILE, SAMPLE_RATE = "File", "SampleRate"
TRANSMISSION = "Transmission"  # a number that the windows of one transmission share
# Where a row came from: a hash of its recording, and the samples in it at which its clip and its window start.
ORIGIN = [RECORDING, CLIP, OFFSET] = ["Recording", "Clip", "Offset"]


def column_of(df: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return a column of metadata, with lists and arrays as tuples, so that its values can be counted."""
    if not isinstance(name, Hashable) or name not in df.columns or name in RAILS:
        others = [column for column in df.columns if column not in RAILS]
        raise ArgumentError(f"the data has no column {name!r} of metadata. It has {listed(others) or 'none'}")
    column = df[name]
    return column.map(_hashable) if pd.api.types.infer_dtype(column).startswith("mixed") else column


def codes_of(df: pd.DataFrame, names: Iterable[Hashable]) -> np.ndarray:
    """Return a number from 0 for each row, which is the same for rows that agree in these columns."""
    codes = np.zeros(len(df), np.int64)
    for name in names:
        column, values = pd.factorize(column_of(df, name), use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + column)[0]
    return codes


def origins_of(df: pd.DataFrame, window: int) -> Origins:
    """Return where each row is from. Rows that give no place are taken to follow each other in one clip."""
    rows, (codes, values) = np.arange(len(df)), pd.factorize(column_of(df, RECORDING))
    keys = values.to_numpy(float) if values.dtype.kind in "iuf" else np.array([*map(str, values)], object)
    recordings = pd.util.hash_array(rows)  # a row from no file is alone
    recordings[codes >= 0] = pd.util.hash_array(keys)[codes[codes >= 0]]
    known = {CLIP, OFFSET} <= set(df.columns)
    clips, offsets = df[[CLIP, OFFSET]].to_numpy(float).T if known else np.full((2, len(df)), np.nan)
    offsets = np.where(np.isnan(offsets), rows * window, offsets)
    return Origins(recordings, np.nan_to_num(clips).astype(np.int64), offsets.astype(np.int64))


def check_names(names: Iterable[str]) -> None:
    if any(name in RAILS for name in names):
        raise ArgumentError("I and Q are the columns of the samples. Give the metadata other names")


def by_position(name: str, values: Any, count: int) -> Any:
    """Return values for a new column. pandas would match a Series by its index, and refuse an array (N, 1)."""
    if isinstance(values, pd.Series):
        values = values.array
    elif isinstance(values, np.ndarray | Tensor) and (values := np.asarray(values)).ndim > 1:
        values = values.reshape(-1) if values.size == len(values) else list(values)
    if pd.api.types.is_list_like(values) and len(values) != count:
        raise ArgumentError(f"the column {name} has {len(values):,} values, for {count:,} examples")
    return values


def _hashable(value: object) -> Hashable:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | dict):
        return tuple(map(_hashable, value.items() if isinstance(value, dict) else value))
    return frozenset(value) if isinstance(value, set) else value
