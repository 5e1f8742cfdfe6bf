"""What all trainers share."""

from abc import ABC, abstractmethod

from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.errors import ArgumentError
from rffm.nn.model import Model
from rffm.nn.train.training_listener import TrainingListener


class TrainingStrategy(ABC):
    def __init__(self) -> None:
        self._listeners: list[TrainingListener] = []

    @abstractmethod
    def __call__(self, model: Model, training: Dataset, validation: Dataset | None, le: Encoder) -> None:
        """Train the model in place."""

    def register_listener(self, listener: TrainingListener) -> None:
        if isinstance(listener, type) or not any(name.startswith("on_") for name in dir(listener)):
            raise ArgumentError(f"a listener is an instance of a TrainingListener, and not {listener!r}")
        self._listeners.append(listener)

    def notify(self, callback: str, **arguments: float) -> None:
        """Call the method of that name on each listener that has it, in the order of their registration."""
        for listener in self._listeners:
            if method := getattr(listener, callback, None):
                method(**arguments)
