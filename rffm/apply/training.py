"""From labelled recordings to a stored classifier."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from rffm.apply.classifier import Card, Classifier
from rffm.apply.outputs import claim_file
from rffm.apply.recipe import Recipe
from rffm.apply.storing import save_classifier
from rffm.checkpoint import Checkpoint, load_pretrained, open_checkpoint
from rffm.config.classifier import ClassifierConfig, classifier_config
from rffm.data.columns import SAMPLE_RATE
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.data.labelled import WINDOW, load_labelled
from rffm.errors import ArgumentError, ConfigError, listed
from rffm.nn.eval import evaluate
from rffm.nn.train import ProgressTrainingListener
from rffm.runtime import out_of_memory_named

Labelled = str | Path | tuple[Dataset, Encoder]
Architecture = Literal["cnn", "cldnn"]

CARRIER_MARGIN = 0.2  # of accuracy: by more than that, the carrier is what tells the classes apart
CARRIER_EXAMPLES = 2000


def finetune(
    run: str | Path,
    labelled: Labelled,
    out: str | Path | None = None,
    overrides: Iterable[str] = (),
    quiet: bool = False,
) -> Classifier:
    """A classifier on the backbone of a run or checkpoint. With `out`, it is also stored in that new file."""
    return _train(open_checkpoint(run), labelled, out, classifier_config(overrides), quiet)


def train_classifier(
    architecture: Architecture,
    labelled: Labelled,
    out: str | Path | None = None,
    overrides: Iterable[str] = (),
    quiet: bool = False,
) -> Classifier:
    """The same from scratch, with `CNN` or `CLDNN`."""
    config = classifier_config(overrides)
    if architecture not in ("cnn", "cldnn"):
        raise ArgumentError(f"the architecture is cnn or cldnn, not {architecture!r}")
    if config.model.freeze:
        raise ConfigError("model.freeze: a new network has nothing worth keeping; that is for `rffm finetune`")
    return _train(architecture, labelled, out, config, quiet)


@out_of_memory_named("lower data.batch_size or data.window")
def _train(
    start: Checkpoint | Architecture, labelled: Labelled, out: str | Path | None, config: ClassifierConfig, quiet: bool
) -> Classifier:
    say: Callable[[str], None] = (lambda _: None) if quiet else print
    path = None if out is None else claim_file(out)
    data, le = labelled if isinstance(labelled, tuple) else _load(labelled, start, config)
    if len(le) < 2:
        raise ArgumentError(f"a classifier needs two classes or more, and there is only {listed(le.labels)}")
    training, validation = _split(data, le, config)
    say(f"{len(data):,} windows of {data.input_samples:,} samples, in {len(le)} classes: {listed(le.labels)}")

    def fit(training: Dataset, validation: Dataset | None, remove_carrier: bool) -> tuple[Classifier, float]:
        classifier = _build(start, data, le, remove_carrier, config)
        recipe = Recipe(config, classifier, len(training))
        say(f"training {classifier.n_trainable_parameters:,} parameters: {recipe.steps:,} steps of {recipe.batch_size}")
        if not quiet:
            recipe.register_listener(_Progress())
        recipe(
            classifier, training, None, le
        )  # the rate ends at zero, and a few windows would choose weights by chance
        if validation is None:
            return classifier, 1.0
        accuracy = evaluate(classifier, validation, le).accuracy
        say(f"validation accuracy {accuracy:.1%}, on {len(validation):,} held-out windows")
        return classifier, accuracy

    asked = config.data.remove_carrier
    remove = asked if asked != "auto" else isinstance(start, str) or start.config.data.remove_carrier
    classifier, accuracy = fit(training, validation, remove)
    if validation is not None and remove and asked == "auto":
        by_carrier = _accuracy_of_carrier(training, validation, le)
        if by_carrier > accuracy + CARRIER_MARGIN:
            say(f"the carrier frequency alone scores {by_carrier:.1%}, so it is tried again with the carrier left in")
            classifier = max([(classifier, accuracy), fit(training, validation, False)], key=lambda pair: pair[1])[0]
            say(f"keeping the one with the carrier {'removed' if classifier.card.remove_carrier else 'left in'}")
    if validation is not None and _starved(training, data, le, config.data.validation_share):
        say("validation took much of some class, so it is trained again on all windows")
        classifier = fit(data, None, classifier.card.remove_carrier)[0]
    if path:
        save_classifier(classifier, path)
        say(f"saved {path}")
    return classifier


def _load(path: str | Path, start: Checkpoint | str, config: ClassifierConfig) -> tuple[Dataset, Encoder]:
    data = config.data
    longest = WINDOW if isinstance(start, str) else start.config.data.patches * start.config.model.patch_size
    window, labels = None if data.window == "auto" else data.window, None if data.labels == "auto" else data.labels
    return load_labelled(path, window, data.datatype, data.sample_rate, labels, longest)


def _split(data: Dataset, le: Encoder, config: ClassifierConfig) -> tuple[Dataset, Dataset | None]:
    if not config.data.validation_share or np.bincount(data.labels(le)).max() < 2:
        return data, None
    return data.split(config.data.validation_share, le.label_name, seed=config.seed)


def _build(
    start: Checkpoint | Architecture, data: Dataset, le: Encoder, remove_carrier: bool, config: ClassifierConfig
) -> Classifier:
    rates = data.df[SAMPLE_RATE].unique() if SAMPLE_RATE in data.columns else np.array([np.nan])
    card = Card(
        architecture=start if isinstance(start, str) else start.config.model,
        input_samples=data.input_samples,
        labels=tuple(le.labels),
        label_name=le.label_name,
        remove_carrier=remove_carrier,
        sample_rates=() if np.isnan(rates).any() else tuple(np.sort(rates).tolist()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        classifier = Classifier(card, config.backend)
    if isinstance(start, Checkpoint):
        classifier.front.get_submodule("model").load_state_dict(load_pretrained(start, "cpu").state_dict())
    if config.model.freeze:
        classifier.freeze()
    return classifier


def _starved(training: Dataset, data: Dataset, le: Encoder, share: float) -> bool:
    """Whether a class lost over twice its share, as one with few recordings does."""
    kept, whole = (np.bincount(part.labels(le), minlength=len(le)) for part in (training, data))
    return bool((whole - kept > 2 * share * whole).any())


def _accuracy_of_carrier(training: Dataset, validation: Dataset, le: Encoder) -> float:
    """Give each held-out window the class of the training window whose mean frequency is nearest."""

    def carriers(data: Dataset) -> tuple[torch.Tensor, np.ndarray]:
        x = data.signals(rows := slice(CARRIER_EXAMPLES))[:, 0].double()  # a split is shuffled
        samples = torch.complex(x[:, 0], x[:, 1])
        return (samples[:, 1:] * samples[:, :-1].conj()).sum(1).angle(), data.labels(le)[rows]

    (known, labels), (asked, truth) = carriers(training), carriers(validation)
    return float(np.mean(labels[(asked[:, None] - known).cos().argmax(1).numpy()] == truth))


class _Progress(ProgressTrainingListener):
    period = "round"

    def on_training_completed(self, best_loss: float, best_epoch: int, total_epochs: int) -> None:
        """No round is chosen, so there is nothing to add."""
