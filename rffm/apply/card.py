"""What the labelled data decide before training: the windows, the sample rate, and the preparation on the card."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rffm.apply.classifier import Card, listed_rates
from rffm.apply.embedder import means_are_signal, without_dc
from rffm.apply.recipe import SAMPLED_ROWS, sampled_rows
from rffm.checkpoint import Checkpoint
from rffm.config.schema import ClassifierConfig
from rffm.data.batches import NOTHING_TO_LEARN
from rffm.data.channels import Tuner, is_same_rate
from rffm.data.columns import SAMPLE_RATE
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.data.labelled import WINDOW, Clips
from rffm.data.transmissions import Survey, training_windows
from rffm.dsp import is_like_noise
from rffm.errors import ArgumentError, RecordingError, listed
from rffm.objectives.downstream import DOWNSTREAM_TASKS
from rffm.recordings import RecordingWarning

Start = Checkpoint | str  # a pretrained backbone, or the name of an architecture

MOST_WINDOWS = 128  # of one transmission
CARRIER_MARGIN = 0.3  # of accuracy: by more than that, the carrier is what tells the classes apart


def load_windows(
    path: str | Path, start: Start, config: ClassifierConfig
) -> tuple[Dataset, Encoder, dict[str, Any], float | None]:
    """Return the windows, their encoder, what they settle of the card, and the fraction of silence around bursts."""
    data = config.data
    clips = Clips.of(path, data.datatype, data.sample_rate, None if data.labels == "auto" else data.labels)
    survey = Survey(clips, data.detect is not False)
    bursty = survey.is_bursty() if data.detect == "auto" else data.detect
    rate = survey.rate(bursty) if data.model_rate == "auto" else data.model_rate
    tuner = Tuner(1, (rate,) if rate else (), bursty, data.remove_carrier is not False)
    if rate and (unknown := [x for x in clips.segments.recordings if not x.sample_rate]):
        text = f"these give no sample rate, and are taken to have {rate:,.0f} a second: {listed(unknown, 3)}"
        warnings.warn(text, RecordingWarning, stacklevel=4)
    longest = WINDOW if isinstance(start, str) else start.config.window
    tuner = replace(tuner, size=clips.window(longest, tuner) if data.window == "auto" else data.window)
    if not bursty:
        return clips.tiled(tuner), clips.le, {"sample_rates": tuner.rates}, None
    facts = {
        "inputs": "transmissions",
        "sample_rates": tuner.rates,
        "remove_carrier": tuner.tuned,
        "remove_dc": False,  # the detector measures it, and a tuned carrier lies at 0 Hz
        "bandwidths": survey.bandwidths(),
        "undetected": tuple(survey.undetected_classes()),
    }
    return training_windows(survey, tuner, MOST_WINDOWS), clips.le, facts, survey.silent_fraction()


def card_for(
    start: Start,
    training: Dataset,
    validation: Dataset | None,
    le: Encoder,
    config: ClassifierConfig,
    facts: dict[str, Any],
) -> Card:
    if odd := [label for label in le.labels if not isinstance(label, str | int)]:
        raise ArgumentError(f"a classifier's labels are text or integers, and not {listed(odd, 5)}")
    x, labels = sample_of_each_class(training, le)
    if x.shape[-1] > 1 and (x == x[..., :1]).all():
        raise RecordingError(f"{NOTHING_TO_LEARN}: the windows are constant. Check the receiver and the datatype")
    if (remove_dc := facts.get("remove_dc", config.data.remove_dc)) == "auto":
        remove_dc = not means_are_signal(x, labels)
    if (remove_carrier := facts.get("remove_carrier", config.data.remove_carrier)) == "auto":
        usual = isinstance(start, str) or start.config.data.remove_carrier
        remove_carrier = usual and not (validation and carrier_decides(training, validation, le, remove_dc))
    faint = is_like_noise(torch.complex(*x[:, 0].double().unbind(1)).numpy()).mean() > 0.02
    card = Card(
        architecture=start if isinstance(start, str) else start.config.model,
        input_samples=training.input_samples,
        labels=tuple(le.labels),
        label_name=le.label_name,
        remove_carrier=remove_carrier,
        remove_dc=remove_dc,
        sample_rates=facts.get("sample_rates") or _rates(training),
        inputs="windows" if config.data.detect is False else "faint clips" if faint else "clips",
        task=config.task,
        outputs=DOWNSTREAM_TASKS[config.task].n_outputs(le),
    )
    return card.model_copy(update=facts)


def _rates(data: Dataset) -> tuple[float, ...]:
    """Return the known sample rates of a Dataset that was given as it is, in rising order."""
    rates = sorted(data.df[SAMPLE_RATE].dropna().unique().tolist()) if SAMPLE_RATE in data.columns else []
    if rates and not is_same_rate(rates[0], rates[-1]):
        warnings.warn(
            f"the recordings have {listed_rates(rates)} samples a second. Nothing is resampled, so the classifier will "
            "know each class only at the rates of its own recordings",
            RecordingWarning,
            stacklevel=2,
        )
    return tuple(rates)


def carrier_decides(training: Dataset, validation: Dataset, le: Encoder, remove_dc: bool) -> bool:
    """Whether a nearest neighbour by the carrier frequency is far more accurate than one by all else in the spectra."""

    def features(data: Dataset) -> tuple[Tensor, Tensor, np.ndarray]:
        x = data.signals(rows := sampled_rows(data)).double()
        x = torch.complex(*(without_dc(x) if remove_dc else x)[:, 0].unbind(1))
        carrier = (x[:, 1:] * x[:, :-1].conj()).sum(1, keepdim=True).angle()
        x = x * torch.exp(-1j * carrier * torch.arange(x.shape[1]))
        spectra = torch.fft.fft(torch.stack([x, x.abs(), x**2, x**4], 1)).abs()
        spectra = nn.functional.normalize(spectra, dim=-1, eps=1e-300).square().sort(descending=True).values
        ranks = torch.logspace(0, math.log2(x.shape[1]), 16, base=2).long().clamp_max(x.shape[1]) - 1
        shape = (spectra[..., ranks] + 1e-6).log().flatten(1)
        return torch.cat([carrier.cos(), carrier.sin()], 1), shape, data.labels(le)[rows]

    (*known, labels), (*asked, truth) = features(training), features(validation)
    by_carrier, by_shape = (
        np.mean(labels[torch.cdist(x, y).argmin(1).numpy()] == truth) for x, y in zip(asked, known, strict=True)
    )
    return bool(by_carrier > by_shape + CARRIER_MARGIN)


def sample_of_each_class(data: Dataset, le: Encoder) -> tuple[Tensor, Tensor]:
    """Return some windows of every class, however rare, and their labels."""
    labels, most = data.labels(le), max(8, SAMPLED_ROWS // len(le))
    classes = (np.flatnonzero(labels == label) for label in np.unique(labels))
    rows = np.concatenate([rows[:: -(-len(rows) // most)] for rows in classes])
    return data.signals(rows), torch.from_numpy(labels[rows])
