"""A network with all that it takes to use it (labels, preprocessing, sample rates), and its file."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from rffm.apply.embedder import Embedder
from rffm.apply.preparation import Preparation
from rffm.checkpoint import (
    Checkpoint,
    is_stored,
    load_pretrained,
    locate,
    open_checkpoint,
    read_header,
    read_stored,
    write_stored,
)
from rffm.config import ModelConfig, registered, validate
from rffm.config.schema import Count, Section
from rffm.data.encoder import Encoder
from rffm.errors import RecordingError, RffmError, WeightsError, listed
from rffm.models import MODELS
from rffm.nn.layers.batch_norm import BatchNorm1d
from rffm.nn.model import Model
from rffm.nn.model.base import File
from rffm.nn.model.factory import ARCHITECTURES, architecture_name
from rffm.recordings import RecordingWarning
from rffm.runtime import Runtime

RATE_TOLERANCE = 0.01


class Card(Section):
    """What a stored classifier says of itself."""

    architecture: str | ModelConfig  # a key of ARCHITECTURES, or a pretrained backbone
    input_samples: Count
    labels: tuple[str | int, ...]
    label_name: str
    remove_carrier: bool = True
    remove_dc: bool = True
    sample_rates: tuple[float, ...] = ()  # in Hz; those of the training examples, where known
    task: str = "classification"
    outputs: Count | None = None  # by default one for each label


class Classifier(Model):
    """Takes raw examples of any gain and DC offset. On a pretrained backbone, `freeze()` makes it a linear probe."""

    precision = "auto"

    def __init__(self, card: Card, backend: str = "auto") -> None:
        super().__init__(card.input_samples, card.outputs or len(card.labels))
        self.card, self.encoder = card, Encoder(card.labels, card.label_name)
        self.trained_on = torch.empty(0, dtype=torch.int64)  # a hash of each training recording's content
        self.front: Preparation | Embedder
        self.head: nn.Module
        if isinstance(card.architecture, str):
            self.front = Preparation(card.remove_carrier, card.remove_dc, backend)
            self.head = ARCHITECTURES[architecture_name(card.architecture)](self.input_samples, self.n_classes)
            self.head.backend = backend
            return
        data = {"remove_carrier": card.remove_carrier, "remove_dc": card.remove_dc, "patches": 2}
        config = validate({"model": card.architecture, "data": data, "backend": backend})
        self.front = Embedder(registered(MODELS, config.model.name, "model.name")(config), self.input_samples)
        linear = nn.Linear(self.front.n_classes, self.n_classes)
        nn.init.zeros_(linear.weight)  # so that the first steps send no noise into the backbone
        self.head = nn.Sequential(BatchNorm1d(self.front.n_classes), linear)

    def forward(self, x: Tensor) -> Tensor:
        x = self._expect_examples(x)
        return self.head(self.front(x))

    def save(self, path: File | None = None) -> None:
        """Store all of the classifier in a `.safetensors` file or over a stored one, and else its bare weights."""
        if isinstance(path, str | os.PathLike) and (Path(path).suffix == ".safetensors" or is_stored(path)):
            return save_classifier(self, Path(path).resolve())
        super().save(path)

    def load(self, path: File | None = None, map_location: Any = "cpu") -> None:
        """Take the weights that `save` wrote, in either form."""
        if not (isinstance(path, str | os.PathLike) and is_stored(path)):
            return super().load(path, map_location)
        if (other := load_classifier(Path(path), "cpu")).card != self.card:
            raise WeightsError(f"{path} is another classifier. Open it with rffm.apply.load_classifier")
        self.load_state_dict(other.state_dict())
        self.trained_on = other.trained_on

    def expect_classes(self) -> None:
        if self.card.task != "classification":
            raise RffmError(f"this model's task is {self.card.task}, so it gives no classes. Call its `outputs`")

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
    """Return the rates as text. Commas between them would be lost among those of the numbers."""
    if len(rates) > 4:
        return f"{len(rates):,} rates from {min(rates):,.0f} to {max(rates):,.0f}"
    return " and ".join(f"{rate:,.0f}" for rate in rates)


def save_classifier(classifier: Classifier, path: str | Path) -> None:
    """Write the card and the weights. It replaces another classifier, but never a checkpoint."""
    if is_stored(path) and "classifier" not in read_header(path):
        raise WeightsError(f"{path} is a checkpoint, which a classifier must not replace. Choose another name")
    tensors = classifier.state_dict() | {"trained_on": classifier.trained_on}
    write_stored(path, tensors, {"classifier": classifier.card.model_dump()})


def load_classifier(
    path: str | Path, device: str = "auto", backend: str = "auto", precision: str = "auto"
) -> Classifier:
    """Return a stored classifier, in eval mode. `precision` is that of its `outputs`, predictions and evaluation."""
    if not isinstance(model := load_model(path, device, backend, precision), Classifier):
        raise RffmError(f"{path} is a pretraining run, and has no labels yet. Make a classifier with `rffm finetune`")
    return model


def load_embedder(
    path: str | Path, window: int | None = None, device: str = "auto", backend: str = "auto", precision: str = "auto"
) -> Embedder:
    """Return the embedder of a run, a checkpoint or a fine-tuned classifier, by default with its training window."""
    model = load_model(path, device, backend, precision)
    embedder = model.front if isinstance(model, Classifier) else model
    if not isinstance(embedder, Embedder):
        raise RffmError(f"{path} is from `rffm train-classifier`, and has no pretrained backbone to give embeddings")
    embedder = embedder if window is None else Embedder(embedder.model, window).eval()
    embedder.precision = precision
    return embedder


def load_model(
    path: str | Path, device: str = "auto", backend: str = "auto", precision: str = "auto"
) -> Classifier | Embedder:
    """Return whichever the path holds. A run or a checkpoint gives an embedder."""
    machine = validate({"device": str(device), "backend": backend, "precision": precision})
    header, tensors = open_checkpoint(path) if locate(path).is_dir() else read_stored(locate(path))
    model: Classifier | Embedder
    if "classifier" in header:
        model = _classifier(path, header["classifier"], tensors, backend).to(Runtime.of(machine).device)
    elif "config" in header:
        checkpoint = Checkpoint(header, tensors)
        model = Embedder(load_pretrained(checkpoint, device, backend), checkpoint.config.window)
    else:
        raise RffmError(f"{path} is an rffm file, but neither a classifier nor a checkpoint")
    model.precision = precision
    return model.eval()


def _classifier(path: str | Path, card: Any, weights: dict[str, Tensor], backend: str) -> Classifier:
    try:
        with torch.random.fork_rng(devices=[]):  # the first weights are drawn only to be replaced
            classifier = Classifier(Card.model_validate(card), backend)
        classifier.trained_on = weights.pop("trained_on", classifier.trained_on).clone()
        classifier.load_state_dict(weights)
    except (ValidationError, RuntimeError) as error:
        raise RffmError(f"{path}: its weights do not fit the classifier that it describes: {error}") from error
    return classifier
