"""A Dataset, an example at a time."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from rffm.data.columns import check_names
from rffm.data.dataset import Dataset
from rffm.errors import ArgumentError, check_count, listed


class DatasetBuilder:
    """Every example has `n` samples and the metadata `keys`. Where they are not given, the first example decides."""

    def __init__(
        self, n: int | None = None, keys: Iterable[str] | None = None, defaults: Mapping[str, Any] | None = None
    ) -> None:
        if n is not None:
            check_count("n", n)
        self._n, self._defaults = n, dict(defaults or {})
        self._keys = None if keys is None else {keys} if isinstance(keys, str) else set(keys)
        if self._keys is not None and (extra := sorted(self._defaults.keys() - self._keys)):
            raise ArgumentError(f"the defaults name {listed(extra)}, which the keys do not")
        self._samples: list[np.ndarray] = []
        self._columns = defaultdict[str, list[Any]](list)

    def add(self, iq: np.ndarray, **metadata: Any) -> Self:
        """Copy in one example: a real array of shape (2, n), with I first."""
        samples, row = np.asarray(iq), self._defaults | metadata
        if samples.ndim != 2 or len(samples) != 2 or not samples.size or samples.dtype.kind not in "iuf":
            raise ArgumentError(
                f"iq must be real, of shape (2, n), and not {samples.dtype} of {samples.shape}. "
                "For complex samples z, give np.stack([z.real, z.imag])"
            )
        n, keys = self._n or samples.shape[1], set(row) if self._keys is None else self._keys
        if samples.shape[1] != n:
            raise ArgumentError(f"the example has {samples.shape[1]:,} samples, and this dataset's have {n:,}")
        if not self._samples or row.keys() != keys:
            check_names(row)
            for problem, names in ("lacks the", keys - row.keys()), ("has the extra", row.keys() - keys):
                if names:
                    raise ArgumentError(f"the example {problem} metadata {listed(sorted(names))}")
        for key, value in copy.deepcopy(row).items():
            self._columns[key].append(value)
        self._n, self._keys = n, keys
        self._samples.append(samples.copy())
        return self

    def build(self) -> Dataset:
        """Return the Dataset. Its columns are I, Q, and the keys in sorted order."""
        if not self._samples:
            raise ArgumentError("there are no examples to build a dataset from. Call add first")
        return Dataset.from_numpy(np.array(self._samples), **dict(sorted(self._columns.items())))
