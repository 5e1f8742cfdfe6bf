"""Labels to class indices, and back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from rffm.errors import ArgumentError, UnknownLabelError, listed


class Encoder:
    """A class's index is its position in `labels`. `label_name` is the column of a Dataset that holds the labels."""

    def __init__(self, labels: Iterable[Any], label_name: str) -> None:
        if isinstance(labels, set | frozenset):  # whose order changes from process to process
            labels = sorted(labels, key=lambda label: (isinstance(label, str), label))
        elif isinstance(labels, Mapping) and {*labels.values()} == {*range(len(labels))}:  # label to index
            labels = sorted(labels, key=labels.__getitem__)
        self._labels, self._label_name = dict(enumerate(_items(labels))), label_name
        self._indices = {label: index for index, label in self._labels.items()}
        if repeated := [label for label, count in Counter(self._labels.values()).items() if count > 1]:
            raise ArgumentError(f"each label must be given once, and these are repeated: {listed(repeated)}")
        if not self._labels:
            raise ArgumentError("an encoder needs at least one label")

    @property
    def labels(self) -> list[Any]:
        return list(self._labels.values())

    @property
    def label_name(self) -> str:
        return self._label_name

    def encode(self, labels: Iterable[Any]) -> list[int]:
        return _look_up(labels, self._indices, "labels")

    def decode(self, encoding: Iterable[Any]) -> list[Any]:
        """Takes tensors and arrays too, such as the result of `Model.predict`."""
        return _look_up(encoding, self._labels, "class indices")

    def __len__(self) -> int:
        return len(self._labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoder) and (self.labels, self.label_name) == (other.labels, other.label_name)

    def __hash__(self) -> int:
        return hash((*self.labels, self.label_name))

    def __repr__(self) -> str:
        return f"Encoder({self.labels!r}, {self.label_name!r})"

    def __str__(self) -> str:
        return "\n".join(f"{label}: {index}" for label, index in self._indices.items())


def _items(values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ArgumentError(f"give a list, such as [{values!r}], and not one value")
    if hasattr(values, "reshape"):
        values = values.reshape(-1).tolist()
    return [value.item() if hasattr(value, "item") else value for value in values]


def _look_up(values: Iterable[Any], table: Mapping[Any, Any], kind: str) -> list[Any]:
    items = _items(values)
    if unknown := dict.fromkeys(repr(item) for item in items if item not in table):
        raise UnknownLabelError(f"unknown {kind}: {listed(unknown)}. The known ones are {listed([*map(repr, table)])}")
    return [table[item] for item in items]
