"""Two classification tasks. Each gives unlabelled data, labelled windows, and test windows from other recordings."""

import math
from pathlib import Path

import numpy as np
import torch

from rffm.apply.embedder import Preparation
from rffm.data import Dataset, Encoder, generate_dataset
from rffm.recordings import Recording, find_recordings

WINDOW = 1024


class Devices:
    """Transmitters, with the gain and the carrier that would give them away made random.

    Every fourth file of a class is for testing. For `validation` those are left alone, and every fourth of the others
    takes their place.
    """

    column = "Label"

    def __init__(self, folder: Path, validation: bool) -> None:
        self.training, self.testing = {}, {}
        for path in sorted(x for x in folder.iterdir() if x.is_dir()):
            files = find_recordings(path)
            for _ in range(1 + validation):
                self.testing[path.name], files = files[3::4], [x for i, x in enumerate(files) if i % 4 != 3]
            self.training[path.name] = files
        self.unlabelled = [recording.path for files in self.training.values() for recording in files]
        self.encoder = Encoder(list(self.training), self.column)

    def labelled(self, count: int, seed: int) -> Dataset:
        return _windows(self.training, count, np.random.default_rng([seed, 0]))

    def test(self, seed: int) -> Dataset:
        return _windows(self.testing, 150, np.random.default_rng([seed, 1]))


def _windows(classes: dict[str, list[Recording]], count: int, generator: np.random.Generator) -> Dataset:
    """The strongest of four random windows, at a random phase and carrier, with noise 0 to 20 dB below it."""
    examples, time = [], np.arange(WINDOW)
    for files in classes.values():
        for pick in generator.integers(len(files), size=count):
            starts = generator.integers(len(files[pick]) - WINDOW + 1, size=4)
            x = max((files[pick].read(start, WINDOW) for start in starts), key=np.linalg.norm)
            phase, carrier, decibels = generator.random(3) * [1, 1, 20]
            x = x * math.sqrt(WINDOW) / np.linalg.norm(x) * np.exp(2j * np.pi * (phase + carrier * time))
            noise = generator.normal(0, math.sqrt(10 ** (-decibels / 10) / 2), (2, WINDOW))
            examples.append(np.stack([x.real, x.imag]) + noise)
    return Dataset.from_numpy(np.array(examples, np.float32), Label=np.repeat(list(classes), count))


class Modulations:
    """The generator's 11 RadioML 2016 classes. Pretraining draws signals of its own, of every modulation."""

    column, snrs = "SNR", (-5, 0, 5, 10, 20)

    def __init__(self, validation: bool) -> None:
        self.unlabelled: list[Path] = []
        self.encoder, self._test_seed = generate_dataset(count=1)[1], 2000 if validation else 1000

    def labelled(self, count: int, seed: int) -> Dataset:
        return generate_dataset(snrs=self.snrs, count=count // len(self.snrs), length=WINDOW, seed=seed)[0]

    def test(self, seed: int) -> Dataset:
        return generate_dataset(snrs=self.snrs, count=25, length=WINDOW, seed=self._test_seed + seed)[0]


def nearest_spectrum(labelled: Dataset, test: Dataset, encoder: Encoder) -> np.ndarray:
    """Whether each test window's nearest neighbour, by a 64-bin log spectrum about its carrier, has its class."""

    def spectra(data: Dataset) -> torch.Tensor:
        x = Preparation(remove_carrier=True)(data.signals(slice(None)))[:, 0]
        frames = torch.complex(x[:, 0], x[:, 1]).unfold(1, 64, 32) * torch.hann_window(64)
        return torch.fft.fft(frames).abs().square().mean(1).log()

    nearest = torch.cdist(spectra(test), spectra(labelled)).argmin(1).numpy()
    return labelled.labels(encoder)[nearest] == test.labels(encoder)
