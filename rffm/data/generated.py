"""Generated signals with labels: as a Dataset, or as a folder of SigMF recordings."""

import hashlib
import itertools
import math
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError

from rffm.config.impairments import CHANNEL, Impairments
from rffm.data.columns import MODULATION, SNR
from rffm.data.dataset import Dataset
from rffm.data.encoder import Encoder
from rffm.errors import ArgumentError, RffmError, check_count
from rffm.files import new_folder
from rffm.recordings import Capture, write_sigmf
from rffm.signals import devices
from rffm.signals.generation import generate
from rffm.signals.modulations import DISTINCT, RADIOML_2016, RADIOML_2018, look_up

GROUPS = {"all": DISTINCT, "radioml2016": RADIOML_2016, "radioml2018": RADIOML_2018}
MOST_IN_SCENE = 100
FEWEST_FILES = 10  # so that whole recordings can be held out
FILE_EXAMPLES = 20_000  # keeps a file's metadata to a few MB
BATCH_SAMPLES = 2**22
SAMPLE_BYTES = 8


class Recipe:
    """Numbered examples of each class at each SNR. A name in `classes` may also be one of GROUPS."""

    def __init__(
        self, classes: Sequence[str], snrs: Sequence[float], length: int, seed: int, channel: Impairments
    ) -> None:
        self.names = list(dict.fromkeys(name for entry in classes for name in GROUPS.get(entry, [entry])))
        look_up(self.names)
        self._length, self._seed, self._channels = length, seed, {snr: _with_noise(channel, snr) for snr in snrs}
        self.pairs = list(itertools.product(self.names, self._channels))

    def examples(self, name: str, snr: float, indices: torch.Tensor) -> Iterator[np.ndarray]:
        """Yield batches of shape (B, length), complex64."""
        for seeds in (indices + _first_seed(self._seed, name, snr)).split(max(1, BATCH_SAMPLES // self._length)):
            yield generate(seeds, self._length, [name], self._channels[snr]).samples.numpy()


def fresh_seed() -> int:
    """Return a seed that no other set has. It ignores the global generators, which a program may seed alike twice."""
    return secrets.randbits(48)  # a JSON reader's doubles hold it exactly


def generate_dataset(
    classes: str | Sequence[str] = RADIOML_2016,
    snrs: Sequence[float] = (0, 10, 20),
    count: int = 100,
    length: int = 1024,
    seed: int | None = None,
    channel: Impairments = CHANNEL,
) -> tuple[Dataset, Encoder]:
    """Return `count` examples of each class at each SNR, in memory. They are those that `rffm synth` writes.

    Without a seed, each call gives new examples. The seed that was used is the Dataset's `metadata["seed"]`.
    """
    check_count("count", count)
    check_count("length", length)
    seed = fresh_seed() if seed is None else seed
    recipe = Recipe([classes] if isinstance(classes, str) else classes, np.ravel(snrs).tolist(), length, seed, channel)
    if not recipe.pairs:
        raise ArgumentError("give one or more SNRs")
    x = np.empty((len(recipe.pairs), count, 2, length), np.float32)
    for block, (name, snr) in zip(x, recipe.pairs, strict=True):
        samples = np.concatenate([*recipe.examples(name, snr, torch.arange(count))])
        block[:, 0], block[:, 1] = samples.real, samples.imag
    names, levels = (np.repeat(values, count) for values in zip(*recipe.pairs, strict=True))
    data = Dataset.from_numpy(x.reshape(-1, 2, length), **{MODULATION: names, SNR: levels})
    return Dataset(data.df, {"seed": seed}), Encoder(recipe.names, MODULATION)


def write_labelled(
    out: Path, classes: Sequence[str], snrs: Sequence[float], count: int, length: int, seed: int, channel: Impairments
) -> int:
    """Write `count` examples of each class at each SNR, and return their number. Every file holds every pair alike."""
    recipe = Recipe(classes, snrs, length, seed, channel)
    pairs = len(recipe.pairs)
    per_file = max(1, min(count // FEWEST_FILES, FILE_EXAMPLES // pairs))
    fields = {
        "core:recorder": "rffm synth",
        "core:description": "Generated examples, each a capture with one annotation.",
        "rffm:classes": recipe.names,
        "rffm:seed": seed,
        "rffm:impairments": channel.model_dump(exclude={"snr_db"}, exclude_none=True),
    }
    with new_folder(out) as folder:
        if (size := pairs * count * length * SAMPLE_BYTES) > (free := shutil.disk_usage(folder).free):
            raise RffmError(f"the examples need {size / 1e9:,.1f} GB and {out} has room for {free / 1e9:,.1f} GB")
        for number, first in enumerate(range(0, count, per_file)):
            indices = torch.arange(first, min(first + per_file, count))
            blocks = (block for pair in recipe.pairs for block in recipe.examples(*pair, indices))
            labels = [pair for pair in recipe.pairs for _ in range(len(indices))]
            captures = [Capture(index * length, length) for index in range(len(labels))]
            with write_sigmf(folder / f"synth-{number:05}.sigmf-meta", blocks, fields, captures) as annotations:
                for capture, (name, snr) in zip(captures, labels, strict=True):
                    annotations.add(capture.start, length, name, {"rffm:snr_db": snr} if math.isfinite(snr) else {})
    return pairs * count


def _with_noise(channel: Impairments, snr: float) -> Impairments:
    try:
        return Impairments.model_validate(dict(channel) | {"snr_db": None if snr == math.inf else snr})
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise RffmError(f"an SNR of {snr:g} dB is not possible: {cause}") from error


def _first_seed(seed: int, name: str, snr: float) -> int:
    """Return a hash, so that sets written with neighbouring seeds share no example."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {name} {float(snr)}".encode(), digest_size=8).digest()) >> 2


def write_bursts(out: Path, names: Sequence[str], count: int, seed: int) -> None:
    """Write a folder for each device, with `count` captures at 250 kS/s of two transmissions each."""
    with new_folder(out) as folder:
        for name, number in itertools.product(dict.fromkeys(names), range(count)):
            samples, _ = devices.capture([name] * 2, 250e3, np.random.default_rng(_first_seed(seed, name, number)))
            (folder / name).mkdir(exist_ok=True)
            devices.as_cu8(samples).tofile(folder / name / f"g{number:03}_433.92M_250k.cu8")


def write_scene(out: Path, names: Sequence[str], count: int, seed: int) -> None:
    """Write one capture at 1.024 MS/s with two busy bands, in which each device sends `count` times."""
    if count > MOST_IN_SCENE:
        raise ArgumentError(f"a scene is made in memory, so a device sends at most {MOST_IN_SCENE} times in it")
    random = np.random.default_rng(seed)
    samples, _ = devices.capture(random.permutation([*names] * count).tolist(), 1.024e6, random, (-250e3, 250e3))
    with new_folder(out) as folder:
        devices.as_cu8(samples).tofile(folder / "scene_433.92M_1024k.cu8")
