"""A network with all that it takes to use it: its labels, its preprocessing and the rates that it knows."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from rffm.apply.embedder import Embedder
from rffm.apply.preparation import Preparation
from rffm.config import ModelConfig, registered, validate
from rffm.config.schema import Count, Section
from rffm.data.encoder import Encoder
from rffm.errors import RecordingError, listed
from rffm.models import MODELS
from rffm.nn.layers.batch_norm import BatchNorm1d
from rffm.nn.model import Model, build_model
from rffm.recordings import RecordingWarning

RATE_TOLERANCE = 0.01


class Card(Section):
    """What a stored classifier says of itself."""

    architecture: Literal["cnn", "cldnn"] | ModelConfig
    input_samples: Count
    labels: tuple[str | int, ...]
    label_name: str
    remove_carrier: bool = True
    sample_rates: tuple[float, ...] = ()  # in Hz; those of the training examples, where known


class Classifier(Model):
    """It takes raw examples of any gain. On a pretrained backbone, `freeze()` makes it a linear probe."""

    precision = "auto"

    def __init__(self, card: Card, backend: str = "auto") -> None:
        super().__init__(card.input_samples, len(card.labels))
        self.card, self.encoder = card, Encoder(card.labels, card.label_name)
        self.front: Preparation | Embedder
        self.head: nn.Module
        if isinstance(card.architecture, str):
            self.front = Preparation(card.remove_carrier)
            self.head = build_model(card.architecture, self.input_samples, self.n_classes)
            return
        data = {"remove_carrier": card.remove_carrier, "patches": 2}
        config = validate({"model": card.architecture, "data": data, "backend": backend})
        self.front = Embedder(registered(MODELS, config.model.name, "model.name")(config), self.input_samples)
        linear = nn.Linear(self.front.n_classes, self.n_classes)
        nn.init.zeros_(linear.weight)  # so that the first steps send no noise into the backbone
        self.head = nn.Sequential(BatchNorm1d(self.front.n_classes), linear)

    def forward(self, x: Tensor) -> Tensor:
        x = self._expect_examples(x)
        return self.head(self.front(x))

    def check_rates(self, rates: Mapping[Any, float | None]) -> None:
        """Refuse a file whose sample rate is none of those that it was trained on, and warn of unknown ones."""
        if not (known := self.card.sample_rates):
            return
        trained = f"the classifier was trained on {listed_rates(known)}"
        for file, rate in rates.items():
            if rate and not any(is_same_rate(rate, x) for x in known):
                raise RecordingError(
                    f"{file} has {rate:,.0f} samples a second, and {trained}. "
                    "Resample it, or pass --any-rate if that does not matter"
                )
        if unknown := [file for file, rate in rates.items() if not rate]:
            text = f"{trained} samples a second, and these give no rate (see --sample-rate): {listed(unknown, 3)}"
            warnings.warn(text, RecordingWarning, stacklevel=2)

    def _freeze(self) -> None:
        self.front.requires_grad_(False)
        if isinstance(self.head, Model):
            self.head.freeze()

    def _unfreeze(self) -> None:
        self.requires_grad_(True)
        if isinstance(self.head, Model):
            self.head.unfreeze()


def is_same_rate(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=RATE_TOLERANCE)


def listed_rates(rates: Sequence[float]) -> str:
    """For a message. Commas would be lost among those of the numbers."""
    if len(rates) > 4:
        return f"{len(rates):,} rates from {min(rates):,.0f} to {max(rates):,.0f}"
    return " and ".join(f"{rate:,.0f}" for rate in rates)
