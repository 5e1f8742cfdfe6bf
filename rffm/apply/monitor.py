"""A classifier on a stream of samples: a named event for each transmission."""

import warnings
from collections.abc import Iterator
from time import monotonic
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from rffm.apply.classifier import UNKNOWN, Classifier, WithEmbedding
from rffm.data.channels import margins, tune
from rffm.dsp import Detector, Transmission
from rffm.errors import ArgumentError, NonFiniteError, RecordingError
from rffm.recordings import RecordingWarning
from rffm.recordings.datatype import Datatype

FIELDS = ["offset", "samples", "seconds", "duration", "frequency", "bandwidth", "snr_db", "label", "confidence"]
READ_BYTES, LATE_SECONDS = 1 << 20, 0.5


class Event(NamedTuple):
    """A transmission and its label. Times are in samples, and the band's edges in cycles per sample."""

    start: int
    end: int
    label: str | int
    confidence: float
    sample_rate: float | None = None
    center_frequency: float | None = None
    band: tuple[float, float] | None = None  # None where the whole band was classified, with no detection
    snr_db: float | None = None

    def row(self) -> dict[str, str | float | None]:
        """Return the FIELDS in seconds and Hz, or None where unknown. Without a center, the frequency is an offset."""
        row: dict[str, str | float | None] = dict.fromkeys(FIELDS)
        if rate := self.sample_rate:
            row |= {"seconds": round(self.start / rate, 9), "duration": round((self.end - self.start) / rate, 9)}
        if rate and self.band:
            row["frequency"] = round((self.center_frequency or 0) + sum(self.band) / 2 * rate)
            row["bandwidth"] = round((self.band[1] - self.band[0]) * rate)
        row |= {"offset": self.start, "samples": self.end - self.start, "label": self.label}
        return row | {"snr_db": self.snr_db and round(self.snr_db, 1), "confidence": round(self.confidence, 4)}


class Monitor:
    """Takes chunks of complex samples, and returns the same events however they are cut, in constant memory.

    With `any_rate` nothing is resampled. `check` is whether it has still to be seen that the rate can serve.
    """

    def __init__(
        self,
        classifier: Classifier,
        sample_rate: float | None = None,
        center_frequency: float | None = None,
        any_rate: bool = False,
        check: bool = True,
    ) -> None:
        classifier.expect_classes()
        self.classifier, self.sample_rate, self.center_frequency = classifier, sample_rate, center_frequency
        self.count = 0  # samples so far
        self._model, self._tuner = WithEmbedding(classifier), classifier.tuner(any_rate)
        self._detector = Detector(sample_rate or next(iter(classifier.card.sample_rates), None))
        if check and not any_rate:
            classifier.check_rates({"the stream": sample_rate})
        self._lead, self._length = margins(self._tuner.size, self._tuner.ratio(sample_rate))
        self._ring = np.zeros(self._detector.longest_delay + self._length, np.complex64)

    @property
    def settled(self) -> int:
        """The sample before which no event that is still to come starts."""
        return self.count - self._detector.longest_delay

    def push(self, samples: np.ndarray) -> list[Event]:
        """Take the next samples, and return the events that ended about a third of a second ago."""
        samples, cut = np.asarray(samples), []
        if samples.ndim != 1 or not np.iscomplexobj(samples):
            raise ArgumentError(f"samples must be a complex vector, not {samples.dtype} of shape {samples.shape}")
        if not (finite := np.isfinite(np.ascontiguousarray(samples).view(samples.real.dtype))).all():
            raise NonFiniteError("input", f"sample {self.count + int(finite.argmin()) // 2:,} of the stream")
        while len(samples):
            at = self.count % len(self._ring)
            part, samples = np.split(samples, [min(self._detector.wanted, len(self._ring) - at)])
            self._ring[at : at + len(part)] = part
            self.count += len(part)
            cut += [(found, self._windows(found)) for found in self._detector.push(part)]
        return self._events(cut)

    def finish(self, whole: bool = False) -> list[Event]:
        """End the stream, and return the last events. With `whole`, a short one in which none is found is one."""
        ended = self._detector.finish() or [Transmission.throughout(0, self.count)] * whole
        return self._events([(found, self._windows(found)) for found in ended])

    def follow(self, pipe: BinaryIO, datatype: str) -> Iterator[Event]:
        """Yield the events in a pipe of raw samples until it ends or Ctrl-C is pressed, and warn if they come late."""
        parsed, rest, behind, warn_at = Datatype.parse(datatype), b"", 0.0, LATE_SECONDS
        self._model.outputs(np.ones((1, self._tuner.size), np.complex64))  # the first call loads and tunes kernels
        try:
            while data := getattr(pipe, "read1", pipe.read)(READ_BYTES):
                began, data = monotonic(), rest + data
                count = len(data) // parsed.sample_bytes
                rest = data[count * parsed.sample_bytes :]
                yield from self.push(parsed.decode(np.frombuffer(data, parsed.component, 2 * count)))
                behind = max(behind + monotonic() - began - count / (self.sample_rate or np.inf), 0)
                if self.sample_rate and behind > warn_at:
                    text = f"falling behind the stream, by {behind:.1f} s at sample {self.count:,}"
                    warnings.warn(f"{text}. A live receiver drops samples; lower its rate", RecordingWarning, 2)
                    warn_at = 2 * behind
                warn_at = warn_at if behind else LATE_SECONDS
        except KeyboardInterrupt:
            pass
        if not self.count:
            raise RecordingError("the pipe ended before its first sample. Did the receiver start?")
        yield from self.finish()

    def _windows(self, found: Transmission) -> np.ndarray:
        starts = self._tuner.starts(found, self.sample_rate) - self._lead
        channel = np.array([self._tuner.channel(found, self.sample_rate, 0, self.count)])
        samples = np.empty((len(starts), self._length), np.complex64)
        for row, at in zip(samples, starts % len(self._ring), strict=True):
            held = self._ring[at : at + self._length]
            row[: len(held)], row[len(held) :] = held, self._ring[: self._length - len(held)]
        return tune(samples, starts, channel.repeat(len(starts), 0), self._tuner.size)

    def _events(self, cut: list[tuple[Transmission, np.ndarray]]) -> list[Event]:
        """On a CPU each transmission is a batch of its own, so that not even the rounding depends on the chunks."""
        if not cut:
            return []
        windows = [x for _, x in cut]
        batches = windows if self._model.device.type == "cpu" else [np.concatenate(windows)]
        outputs = torch.cat([self._model.outputs(x) for x in batches]).split([*map(len, windows)])
        return [self._event(found, x) for (found, _), x in zip(cut, outputs, strict=True)]

    def _event(self, found: Transmission, outputs: torch.Tensor) -> Event:
        if not outputs.isfinite().all():
            raise NonFiniteError("forward", f"the outputs for the transmission at sample {found.start:,}")
        decision = self.classifier.decide(outputs, torch.zeros(len(outputs), dtype=torch.int64))
        label, confidence = self.classifier.names(decision)[0], float(decision.confidences)
        event = Event(found.start, found.end, label, confidence, self.sample_rate, self.center_frequency)
        if np.isnan(found.snr_db):
            return event
        if self.classifier.reject and (found.high - found.low) * self._tuner.ratio(self.sample_rate) > 1.5:
            event = event._replace(label=UNKNOWN, confidence=1.0)  # the classifier has seen only a slice of it
        return event._replace(band=(found.low, found.high), snr_db=found.snr_db)
