"""A network with all that it takes to use it (labels, preprocessing, sample rates), and its file."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn

from rffm.apply.calibration import Calibration, pool
from rffm.apply.embedder import Embedder, Preparation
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
from rffm.data.channels import Tuner
from rffm.data.encoder import Encoder
from rffm.errors import ArgumentError, RecordingError, RffmError, WeightsError, listed
from rffm.models import MODELS
from rffm.nn.layers.batch_norm import BatchNorm1d
from rffm.nn.model import Model
from rffm.nn.model.base import File
from rffm.nn.model.factory import ARCHITECTURES, architecture_name
from rffm.recordings import RecordingWarning
from rffm.runtime import Runtime

UNKNOWN, SILENCE = "unknown", "silence"
REJECT = 0.01
LONGEST_SPAN = 1 << 22  # samples that are resampled into one window


class Card(Section):
    """What a stored classifier says of itself."""

    architecture: str | ModelConfig  # a key of ARCHITECTURES, or a pretrained backbone
    input_samples: Count
    labels: tuple[str | int, ...]
    label_name: str
    remove_carrier: bool = True
    remove_dc: bool = True
    sample_rates: tuple[float, ...] = ()  # in Hz; the one that it takes, if known. Format 1 may list several
    task: str = "classification"
    outputs: Count | None = None  # by default one for each label
    # What it was trained on: detected and filtered transmissions; clips that are signal throughout; clips of which some
    # look like noise, so that a capture in which nothing is detected may still be signal; or windows, never detected.
    inputs: Literal["transmissions", "clips", "faint clips", "windows"] = "faint clips"
    bandwidths: dict[str, float] = Field(default_factory=dict)  # in Hz: that of each class's transmissions
    undetected: tuple[str, ...] = ()  # the classes whose clips were taken whole, since nothing was found in them
    training: dict[str, str | int | float] = Field(default_factory=dict)  # how it was made, for `rffm inspect`


class Decisions(NamedTuple):
    """A row for each window or transmission."""

    logits: Tensor  # at the calibrated temperature
    confidences: Tensor
    classes: Tensor
    unknown: Tensor


class Classifier(Model):
    """Takes raw examples of any gain and DC offset. On a pretrained backbone, `freeze()` makes it a linear probe."""

    precision = "auto"
    reject = REJECT  # the fraction of known transmissions that may be called unknown
    calibration: Calibration | None = None  # training sets it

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
        other = load_classifier(Path(path), "cpu")
        if other.card.model_dump(exclude={"training"}) != self.card.model_dump(exclude={"training"}):
            raise WeightsError(f"{path} is another classifier. Open it with rffm.apply.load_classifier")
        self.load_state_dict(other.state_dict())
        self.card, self.trained_on, self.calibration = other.card, other.trained_on, other.calibration

    def expect_classes(self) -> None:
        if self.card.task != "classification":
            raise RffmError(f"this model's task is {self.card.task}, so it gives no classes. Call its `outputs`")

    def tuner(self, any_rate: bool = False) -> Tuner:
        """Return how recordings become its windows. With `any_rate` they are never resampled."""
        card = self.card
        rates = () if any_rate else card.sample_rates
        return Tuner(card.input_samples, rates, card.inputs == "transmissions", card.remove_carrier)

    def check_rates(self, rates: Mapping[Any, float | None]) -> None:
        """Refuse a recording whose sample rate cannot be brought to the classifier's, and warn of unknown rates."""
        if not (known := self.card.sample_rates):
            return
        trained, tuner = f"the classifier takes {listed_rates(known)} samples a second", self.tuner()
        needs = self.card.bandwidths or {"its classes": known[0] / 2}
        for rate, name in {rate: name for name, rate in rates.items() if rate and tuner.ratio(rate) != 1}.items():
            has, lost = f"{name} has {rate:,.0f} samples a second", [x for x in needs if needs[x] > rate]
            if len(lost) == len(needs):
                raise RecordingError(
                    f"{has}, too few to hold any class: {trained}, and needs a band of {min(needs.values()):,.0f} Hz. "
                    "Record at a higher rate, or correct this one with --sample-rate"
                )
            if tuner.ratio(rate) * self.input_samples > LONGEST_SPAN:
                raise RecordingError(
                    f"{has} and {trained}, so a window would span over {LONGEST_SPAN:,} samples. "
                    "Decimate it, or correct its rate with --sample-rate"
                )
            if lost:
                warnings.warn(f"{has}, too few to hold {listed(lost)}", RecordingWarning, stacklevel=2)
        if unknown := [name for name, rate in rates.items() if not rate]:
            text = f"{trained}, and these give no rate (see --sample-rate): {listed(unknown, 3)}"
            warnings.warn(text, RecordingWarning, stacklevel=2)

    def decide(self, outputs: Tensor, groups: Tensor | None = None) -> Decisions:
        """Return a decision for each row of the outputs of `WithEmbedding`, or on the mean of each group of rows."""
        counts = torch.ones(len(outputs)) if groups is None else groups.bincount()
        outputs = outputs.float() if groups is None else pool(outputs.float(), groups)
        logits, embeddings = outputs[:, : self.n_classes], outputs[:, self.n_classes :]
        if (calibration := self.calibration) is None:
            return Decisions(logits, *logits.softmax(1).max(1), torch.zeros(len(logits), dtype=torch.bool))
        logits = logits / calibration.temperature
        confidences, classes = logits.softmax(1).max(1)
        counts = counts if self.card.inputs == "transmissions" else torch.ones(len(logits))  # as it was calibrated
        excess = calibration.distances(embeddings, classes, counts) / calibration.threshold(self.reject)
        doubts = (excess.log() / calibration.spread).sigmoid()
        return Decisions(logits, torch.where(excess > 1, doubts, confidences), classes, excess > 1)

    def names(self, decisions: Decisions) -> list[str | int]:
        """Return each decision's label, or `unknown`."""
        pairs = zip(decisions.classes.tolist(), decisions.unknown.tolist(), strict=True)
        return [UNKNOWN if unknown else self.card.labels[index] for index, unknown in pairs]

    def _freeze(self) -> None:
        self.front.requires_grad_(False)
        if isinstance(self.head, Model):
            self.head.freeze()

    def _unfreeze(self) -> None:
        self.requires_grad_(True)
        if isinstance(self.head, Model):
            self.head.unfreeze()


class WithEmbedding(Model):
    """A classifier's logits, followed by its embedding. A network without a backbone gives its logits for that."""

    def __init__(self, classifier: Classifier) -> None:
        width = classifier.front.n_classes if isinstance(classifier.front, Embedder) else classifier.n_classes
        super().__init__(classifier.input_samples, classifier.n_classes + width)
        self.classifier, self.precision, self.training = classifier, classifier.precision, False

    def forward(self, x: Tensor) -> Tensor:
        front = self.classifier.front
        logits = self.classifier.head(prepared := front(x))
        return torch.cat([logits, prepared if isinstance(front, Embedder) else logits], 1)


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
    if classifier.calibration:
        tensors |= {f"calibration.{name}": x for name, x in classifier.calibration._asdict().items()}
    write_stored(path, tensors, {"classifier": classifier.card.model_dump()})


def load_classifier(
    path: str | Path, device: str = "auto", backend: str = "auto", precision: str = "auto", reject: float = REJECT
) -> Classifier:
    """Return a stored classifier, in eval mode. `precision` is that of its `outputs`, predictions and evaluation.

    `reject` is the fraction of known transmissions that it may call unknown. With 0, nothing is unknown.
    """
    if not 0 <= reject < 1:
        raise ArgumentError(f"reject is a fraction from 0 to under 1, such as 0.05, and not {reject}")
    if not isinstance(model := load_model(path, device, backend, precision), Classifier):
        raise RffmError(f"{path} is a pretraining run, and has no labels yet. Make a classifier with `rffm finetune`")
    model.reject = reject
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
        if "calibration.means" in weights:
            classifier.calibration = Calibration(
                *(weights.pop(f"calibration.{x}").clone() for x in Calibration._fields)
            )
        classifier.load_state_dict(weights)
    except (ValidationError, KeyError, RuntimeError) as error:
        raise RffmError(f"{path}: its weights do not fit the classifier that it describes: {error}") from error
    return classifier
