"""Where windows come from. A source turns each row of uniform draws into one window.

That takes two calls. `fetch` waits for the disk, touches no GPU, and may run ahead on another thread. `pairs` then
gives I and Q, (B, S, 2), on the device.
"""

import hashlib
import logging
import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rffm import signals
from rffm.batch import PREFIX_LENGTH
from rffm.config import Config, SourceConfig
from rffm.config.impairments import Impairments
from rffm.data.reading import read_into
from rffm.data.segments import Segments, scrambled
from rffm.data.silence import Silence
from rffm.errors import ConfigError, RecordingError
from rffm.recordings import Recording, RecordingWarning, short_names
from rffm.recordings.recording import capture_at
from rffm.runtime import Runtime
from rffm.signals.modulations import DISTINCT
from rffm.transfers import upload
from rffm_kernels.torch_internals import compile_error

DRAWS = 3
ATTEMPTS, SPARES = 64, 64  # to draw a usable window; and the usable ones that are found at the start, for when all fail
SURVEYED = 128  # segments, for the fraction of silence
MOST_WARNINGS = 10  # of dropouts
COMPARED = np.arange(16) * (5**0.5 - 1) / 2 % 1  # the places in a window that tell if it is constant. No tone fits them
HASHED_SAMPLES, HASHED_STRETCHES = 1 << 25, 1 << 13  # shared among the recordings: a cold disk seeks for each stretch


class Windows(NamedTuple):
    payload: Tensor  # samples as they are stored, or the seeds of generated ones
    lengths: np.ndarray  # (B,)
    metadata: np.ndarray  # (B, 3) in Hz, NaN where unknown


def seeds_of(draws: np.ndarray) -> Tensor:
    return torch.from_numpy((draws * 2**53).astype(np.int64))


def view_seeds(seeds: Tensor, views: int) -> Tensor:
    return (views * seeds[:, None] + torch.arange(views)).flatten()


class Recorded:
    """Random windows of recordings, in which all samples of one weight are about equally likely.

    The three draws pick a run (a segment, or all of a data set's), a position in a segment, and a segment of the run.
    A segment that is shorter than a window is taken whole. Where all are, the windows are only as long as they need be.
    A window that is constant or not finite is drawn again, from draws that depend only on its first ones.
    """

    def __init__(self, segments: Segments, sources: Mapping[Recording, SourceConfig], config: Config) -> None:
        self.segments, self.sources, patch_size = segments, sources, config.views * config.model.patch_size
        self.size = min(config.views * config.window, -(-int(segments.length.max()) // patch_size) * patch_size)
        continues = segments.each(lambda x: x.examples is not None) & (np.diff(segments.source, prepend=-1) == 0)
        self._firsts = np.flatnonzero(~continues)
        self._counts, runs = np.diff(self._firsts, append=len(segments)), segments[self._firsts]
        chances = np.cumsum(runs.each(lambda x: sources[x].weight) * self._counts * np.maximum(runs.length, self.size))
        self._ends = chances[:-1] / chances[-1]
        self._metadata = np.array([_metadata(x, start) for x, start, _ in runs], np.float64)  # None becomes NaN
        self._recordings = dict.fromkeys(x for x, _, _ in runs)
        annotated = (x for x in self._recordings if sources[x].bandwidth is None)
        self._bandwidths = {x: found for x in annotated if (found := _Bandwidths(x)).rows}
        # Integers travel as they are where all files share their dtype: a half or a quarter of the bytes.
        first, *others = {x.datatype.component.newbyteorder("=") for x in self._recordings}
        self._dtype = np.dtype(np.float32) if others or first.kind == "f" else first
        self._skip, self._reported = config.data.skip, set[tuple[Recording, bool]]()
        self._silence = Silence(runs, self.size) if self._skip == "silence" else None
        self._spares = np.empty((0, DRAWS))
        draws = np.random.default_rng(0).random((SPARES, DRAWS))
        self._spares = np.delete(draws, self._fill(np.empty((SPARES, self.size, 2), self._dtype), draws)[2], 0)

    def __bool__(self) -> bool:
        """Return whether any usable window was found."""
        return len(self._spares) > 0

    def __str__(self) -> str:
        count, datatypes = len(self._recordings), ", ".join(sorted({x.datatype.name for x in self._recordings}))
        text = f"{self.segments.length.sum():,} samples of {count:,} recording{'s' * (count != 1)} ({datatypes})"
        runs = np.searchsorted(self._ends, (np.arange(SURVEYED) + 0.5) / SURVEYED)
        silent = round(100 * self._silence.fractions(runs).mean()) if self._silence else 0
        return f"{text}; about {min(silent, 99)}% is silence, which is skipped" if silent else text

    def contents(self) -> list[tuple[str, str]]:
        """Return each recording's name, and a hash of what windows get from it, which does not depend on its path.

        The recordings share HASHED_SAMPLES. Of one that is longer than its part, a few even stretches count.
        """
        digests = {x: hashlib.sha256(x.datatype.name.encode()) for x in self._recordings}
        runs = zip(self.segments[self._firsts], self._firsts, self._counts, self._metadata, strict=True)
        for (x, start, length), first, count, metadata in runs:
            digests[x].update(np.array([0 if x.examples else start, length, self.sources[x].weight, *metadata]).data)
            digests[x].update(np.array(self._bandwidths[x].rows if x in self._bandwidths else [], np.float64).tobytes())
            digests[x].update(self.segments.start[first : first + count] // length if x.examples else b"")
        samples, count = max(512, HASHED_SAMPLES // len(digests)), min(8, max(2, HASHED_STRETCHES // len(digests)))
        for x, digest in digests.items():
            digest.update(b"".join(part.data for part in x.stretches(samples, count)))
        names = short_names(digests)
        return [(names[x], digest.hexdigest()[:16]) for x, digest in digests.items()]

    def origins(self, draws: np.ndarray) -> list[dict[str, Any]]:
        """Return each window's file, first sample and length."""
        windows, _, _ = self._fill(np.empty((len(draws), self.size, 2), self._dtype), draws.copy())
        return [{"file": str(x), "start": start, "samples": length} for x, start, length in windows]

    def fetch(self, draws: np.ndarray, pinned: bool = False) -> Windows:
        signed = getattr(torch, self._dtype.name.removeprefix("u"))
        payload = torch.empty(len(draws), self.size, 2, dtype=signed, pin_memory=pinned)
        windows, runs, failed = self._fill(samples := payload.numpy().view(self._dtype), draws.copy())
        for x, _, _ in windows[failed]:
            raise RecordingError(f"{x}: it has changed since it was opened: a window is now constant or not finite")
        metadata = self._metadata[runs]
        if self._dtype.kind == "u":  # flipping the top bit subtracts the midpoint, and saves the GPU a launch
            samples ^= 1 << (8 * self._dtype.itemsize - 1)
        for i, (x, start, length) in enumerate(windows if self._bandwidths else ()):
            if x in self._bandwidths and (bandwidth := self._bandwidths[x].of(start, start + length)):
                metadata[i, 2] = bandwidth
        return Windows(payload, windows.length, metadata)

    def pairs(self, windows: Windows, device: torch.device) -> Tensor:
        """Return the samples in their stored dtype and scale, which preparation takes as they are."""
        return windows.payload.to(device, non_blocking=True)

    def _fill(self, out: np.ndarray, draws: np.ndarray) -> tuple[Segments, np.ndarray, np.ndarray]:
        """Read usable windows into `out`, changing `draws` to theirs. Return them, their runs, and any that failed."""
        windows, runs = self._draw(draws)
        if not len(pending := np.flatnonzero(self._unusable(read_into(out, windows), windows))):
            return windows, runs, pending
        for attempt in range(1, ATTEMPTS + 1):
            draws[pending] = scrambled(draws[pending], attempt)
            if attempt == ATTEMPTS and self:
                draws[pending] = self._spares[(draws[pending, 0] * len(self._spares)).astype(np.int64)]
            windows, _ = self._draw(draws[pending])
            out[pending] = samples = read_into(out[pending], windows)
            if not len(pending := pending[self._unusable(samples, windows)]):
                break
        return *self._draw(draws), pending

    def _unusable(self, samples: np.ndarray, windows: Segments) -> np.ndarray:
        """Return a mask of the windows to draw again, and warn once for each recording and cause."""
        constant = broken = np.zeros(len(windows), bool)
        if self._skip != "nothing":
            offsets = (windows.length[:, None] * COMPARED).astype(np.int64)
            places = np.arange(len(windows))[:, None] * self.size + offsets
            values = samples.view(f"u{2 * samples.itemsize}").take(places)
            constant = (values == values[:, :1]).all(1)
        if self._dtype.kind == "f":
            broken = ~np.isfinite(samples).all(axis=(1, 2))
        for (x, start, _), nan in zip(windows[constant | broken], broken[constant | broken], strict=True):
            if (x, nan) not in self._reported and (nan or len(self._reported) < MOST_WARNINGS):
                self._reported.add((x, nan))
                cause = "hold NaN or infinity" if nan else "are constant, as in a dropout,"
                text = f"{x}: windows that {cause} are skipped, such as the one from sample {start:,}"
                warnings.warn(text, RecordingWarning, stacklevel=1)
        return constant | broken

    def _draw(self, draws: np.ndarray) -> tuple[Segments, np.ndarray]:
        """Return a window for each row of draws, and its run."""
        runs = np.searchsorted(self._ends, draws[:, 0], side="right")
        rows = self._firsts[runs] + (draws[:, 2] * self._counts[runs]).astype(np.int64)
        windows = self.segments[rows].windows(self.size, draws[:, 1])
        return self._silence.avoid(windows, runs, draws[:, 1]) if self._silence else windows, runs


def _metadata(recording: Recording, sample: int) -> tuple[float | None, ...]:
    return recording.sample_rate, capture_at(recording.captures, sample).center_frequency, recording.bandwidth


class _Bandwidths:
    """The bandwidths that a recording's annotations give."""

    def __init__(self, recording: Recording) -> None:
        self.rows = sorted(
            (a.start, a.start + a.length, a.bandwidth) for a in recording.annotations if a.bandwidth and a.length
        )
        self.starts = [start for start, _, _ in self.rows]
        self.reach = list(accumulate((end for _, end, _ in self.rows), max))

    def of(self, start: int, end: int) -> float | None:
        """Return the bandwidth of a window, where annotations hold all of it and agree."""
        last, first = bisect_right(self.starts, start), bisect_right(self.reach, end - 1)
        found = {bandwidth for _, until, bandwidth in self.rows[first:last] if until >= end}
        return found.pop() if len(found) == 1 else None


class Generated:
    """Modulated signals without end. They have no sample rate or frequency."""

    def __init__(self, config: Config) -> None:
        self.size, self.channel, self._config = config.views * config.window, config.data.channel, config
        self.modulations = config.data.modulations or DISTINCT
        self._compiles: bool | None = None  # decided at the first batch on a GPU
        if unknown := [name for name in self.modulations if name not in signals.MODULATIONS]:
            raise ConfigError(f"data.modulations: {unknown[0]!r} is none of {', '.join(signals.MODULATIONS)}")

    def __str__(self) -> str:
        text = f"generated signals of {len(self.modulations)} modulation{'s' * (len(self.modulations) != 1)}"
        pulses = self._config.data.pulse_fraction
        return f"{text}; {pulses:.0%} are pulse-keyed transmitters instead" if pulses else text

    def contents(self) -> list[tuple[str, str]]:
        return []  # the settings say it all

    def origins(self, draws: np.ndarray) -> list[dict[str, Any]]:
        return [{"seed": seed, "samples": self.size} for seed in seeds_of(draws[:, 0]).tolist()]

    def fetch(self, draws: np.ndarray, pinned: bool = False) -> Windows:
        metadata = np.full((len(draws), PREFIX_LENGTH), np.nan)
        return Windows(seeds_of(draws[:, 0]), np.full(len(draws), self.size), metadata)

    def pairs(self, windows: Windows, device: torch.device) -> Tensor:
        """Generate the samples on the device. On a GPU they are compiled if the step is, to save launches."""
        if self._config.views > 1 or self._config.data.pulse_fraction:
            return self._mixed(windows.payload, device)
        generate = partial(signals.generate, windows.payload, self.size, self.modulations, self.channel, device)
        if self._compiles is None and device.type == "cuda":
            self._compiles = Runtime.of(self._config, device).compile and _compiles(generate)
        return torch.view_as_real(generate(compile=bool(self._compiles) and device.type == "cuda").samples)

    def _mixed(self, seeds: Tensor, device: torch.device) -> Tensor:
        """Send pulses for some seeds and modulations for the rest, and give each view a channel of its own."""
        sent, views = torch.empty(len(seeds), 2, self.size, device=device), self._config.views
        pulsed = seeds < self._config.data.pulse_fraction * 2**53
        if len(rows := pulsed.nonzero()[:, 0]):
            sent[upload(rows, device)] = signals.generate_pulses(upload(seeds[rows], device), self.size)
        if len(rows := (~pulsed).nonzero()[:, 0]):
            modulated = signals.generate(seeds[rows], self.size, self.modulations, Impairments(), device)
            sent[upload(rows, device)] = torch.view_as_real(modulated.samples).mT
        parts = sent.unflatten(2, (views, -1)).transpose(1, 2).flatten(0, 1)
        return signals.impair(parts, view_seeds(seeds, views), self.channel, causal=False).mT.reshape(len(seeds), -1, 2)


def _compiles(generate: Callable[..., signals.Signals]) -> bool:
    """Whether generation compiles, and then gives the signals that it gives uncompiled. If not, it logs why."""
    try:
        compiled, eager = (torch.view_as_real(generate(compile=compile).samples) for compile in (True, False))
        if ((compiled - eager).abs().mean((1, 2)) < 1e-3).all():
            return True
        problem = "the compiled code gives other samples"
    except compile_error() as error:
        problem = str(error).strip().splitlines()[0]
    logging.getLogger("rffm").warning("Generating signals uncompiled: %s", problem)
    return False
