"""From labelled recordings to a stored classifier."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from rffm.apply.classifier import Card, Classifier, is_same_rate, listed_rates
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
from rffm.files import unused
from rffm.nn.eval import evaluate
from rffm.nn.train import ProgressTrainingListener
from rffm.recordings import RecordingWarning
from rffm.runtime import out_of_memory_named

Labelled = str | Path | tuple[Dataset, Encoder]
Architecture = Literal["cnn", "cldnn"]
Start = Checkpoint | Architecture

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
    start: Start, labelled: Labelled, out: str | Path | None, config: ClassifierConfig, quiet: bool
) -> Classifier:
    path = None if out is None else claim_file(out)
    data, le = labelled if isinstance(labelled, tuple) else _load(labelled, start, config)
    classifier = _Trainer(start, data, le, config, quiet).train()
    if path:
        if (free := unused(path.parent, path.stem, path.suffix)) != path:
            warnings.warn(f"{path} has appeared since training began, so this classifier goes to {free}", stacklevel=4)
        save_classifier(classifier, free)
        if not quiet:
            print(f"saved {free}")
    return classifier


class _Trainer:
    """Fits once, and again where validation shows a reason."""

    def __init__(self, start: Start, data: Dataset, le: Encoder, config: ClassifierConfig, quiet: bool) -> None:
        if len(le) < 2:
            raise ArgumentError(f"a classifier needs two classes or more, and there is only {listed(le.labels)}")
        if odd := [label for label in le.labels if not isinstance(label, str | int)]:
            raise ArgumentError(f"a classifier's labels are text or whole numbers, and not {listed(odd, 5)}")
        self.start, self.data, self.le, self.config, self.quiet = start, data, le, config, quiet
        self.rates = _rates(data)

    def train(self) -> Classifier:
        data, le, share, asked = self.data, self.le, self.config.data.validation_share, self.config.data.remove_carrier
        self._say(f"{len(data):,} windows of {data.input_samples:,} samples, in {len(le)} classes: {listed(le.labels)}")
        if not self.rates:
            self._say("their sample rate is unknown (see data.sample_rate), so no recording will be checked against it")
        usual = isinstance(self.start, str) or self.start.config.data.remove_carrier
        remove = usual if asked == "auto" else asked
        if not share or np.bincount(data.labels(le)).max() < 2:
            return self._fit(data, remove)

        training, validation = data.split(share, le.label_name, seed=self.config.seed)
        classifier = self._fit(training, remove)
        accuracy = self._score(classifier, validation)
        by_carrier = _accuracy_of_carrier(training, validation, le) if remove and asked == "auto" else 0
        if by_carrier > accuracy + CARRIER_MARGIN:
            self._say(f"the carrier frequency alone scores {by_carrier:.1%}, so it is tried again with that left in")
            other = self._fit(training, False)
            if self._score(other, validation) > accuracy:
                classifier, remove = other, False
            self._say(f"keeping the one with the carrier {'removed' if remove else 'left in'}")
        if _starved(training, data, le, share):
            self._say("validation took much of some class, so it is trained again on all windows")
            return self._fit(data, remove)
        return classifier

    def _fit(self, data: Dataset, remove_carrier: bool) -> Classifier:
        classifier = self._build(remove_carrier)
        recipe = Recipe(self.config, classifier, len(data))
        steps = f"{recipe.steps:,} steps of {recipe.batch_size} windows, in {recipe.max_epochs} rounds"
        self._say(f"training {classifier.n_trainable_parameters:,} parameters: {steps}")
        if not self.quiet:
            recipe.register_listener(_Progress())
        recipe(classifier, data, None, self.le)  # no round is chosen: a few held-out windows would choose by chance
        return classifier

    def _build(self, remove_carrier: bool) -> Classifier:
        start, config = self.start, self.config
        card = Card(
            architecture=start if isinstance(start, str) else start.config.model,
            input_samples=self.data.input_samples,
            labels=tuple(self.le.labels),
            label_name=self.le.label_name,
            remove_carrier=remove_carrier,
            sample_rates=self.rates,
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            classifier = Classifier(card, config.backend)
        if isinstance(start, Checkpoint):
            pretrained = load_pretrained(start, config.device, config.backend)  # refuses a back end that cannot run
            classifier.front.get_submodule("model").load_state_dict(pretrained.state_dict())
        if config.model.freeze:
            classifier.freeze()
        return classifier

    def _score(self, classifier: Classifier, validation: Dataset) -> float:
        accuracy = evaluate(classifier, validation, self.le).accuracy
        self._say(f"validation accuracy {accuracy:.1%}, on {len(validation):,} held-out windows")
        return accuracy

    def _say(self, text: str) -> None:
        if not self.quiet:
            print(text, flush=True)


def _load(path: str | Path, start: Start, config: ClassifierConfig) -> tuple[Dataset, Encoder]:
    data = config.data
    longest = WINDOW if isinstance(start, str) else start.config.window
    window, labels = None if data.window == "auto" else data.window, None if data.labels == "auto" else data.labels
    return load_labelled(path, window, data.datatype, data.sample_rate, labels, longest)


def _rates(data: Dataset) -> tuple[float, ...]:
    """The sample rates that are known, in rising order."""
    rates = sorted(data.df[SAMPLE_RATE].dropna().unique().tolist()) if SAMPLE_RATE in data.columns else []
    if rates and not is_same_rate(rates[0], rates[-1]):
        warnings.warn(
            f"the recordings have {listed_rates(rates)} samples a second. Nothing is resampled, so the classifier will "
            "know each class only at the rates of its own recordings",
            RecordingWarning,
            stacklevel=2,
        )
    return tuple(rates)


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
