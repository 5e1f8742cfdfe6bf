"""Classifiers to files, and classifiers and embedders from files and runs."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from rffm.apply.classifier import Card, Classifier
from rffm.apply.embedder import Embedder
from rffm.checkpoint import Checkpoint, load_pretrained, open_checkpoint, read_stored, write_stored
from rffm.config import validate
from rffm.errors import RffmError
from rffm.runtime import Runtime


def save_classifier(classifier: Classifier, path: str | Path) -> None:
    write_stored(path, classifier.state_dict(), {"classifier": classifier.card.model_dump()})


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
    header, tensors = open_checkpoint(path) if Path(path).is_dir() else read_stored(path)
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
        classifier.load_state_dict(weights)
    except (ValidationError, RuntimeError) as error:
        raise RffmError(f"{path}: its weights do not fit the classifier that it describes: {error}") from error
    return classifier
