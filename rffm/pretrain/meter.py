"""How fast a run goes, over all its ranks."""

import time
from typing import NamedTuple

from torch import Tensor

from rffm.models import Qwen3CausalIQ, TinyCausalIQ
from rffm.pretrain.trainer import Trainer
from rffm.runtime import sizes_of

STEPS_BETWEEN_READINGS = 10


class Rates(NamedTuple):
    steps_per_second: float
    tokens_per_second: float
    samples_per_second: float
    flops_per_second: float

    def __str__(self) -> str:
        rates = zip(self[1:], ("tokens", "samples", "FLOP"), strict=True)
        return "  ".join(f"{_short(rate)} {unit}/s" for rate, unit in rates)


class Reading(NamedTuple):
    seconds: float
    counts: tuple[float, ...]  # so far, in the order of Rates

    def since(self, earlier: "Reading") -> Rates:
        seconds = max(1e-9, self.seconds - earlier.seconds)
        return Rates(*((now - then) / seconds for now, then in zip(self.counts, earlier.counts, strict=True)))


class Meter:
    """A token costs 6 FLOP for each weight of a matrix, and for each query element of each token up to it, 12."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, sizes = trainer, sizes_of(trainer.config)
        self._per_token = 6 * sum(x.numel() for x in trainer.task.parameters() if x.dim() > 1)
        attends = isinstance(trainer.task.model, Qwen3CausalIQ | TinyCausalIQ)
        self._per_pair = 12 * attends * trainer.config.model.layers * sizes.query_heads * sizes.head_width
        self._tokens, self._flops = 0, 0.0
        self._elements: Tensor | int = 0  # it stays on the device until it is read
        self._start = self._lap = self._read()
        self._first_step = trainer.done + 1
        self.overall: Rates | None = None  # since the first step, which compiles

    def count(self, lap: bool) -> Rates | None:
        """All ranks call it after each step. A lap returns the rates since the last one, pauses included."""
        if batch := self._trainer.batch:
            tokens = batch.valid_tokens
            self._tokens += tokens
            self._flops += tokens * (self._per_token + self._per_pair * tokens / len(batch) / 2)
            self._elements = self._elements + batch.element_mask.count_nonzero()
        first = self._trainer.done == self._first_step
        if not (lap or first or self._trainer.done % STEPS_BETWEEN_READINGS == 0):
            return None
        now, before = self._read(), self._lap
        self.overall = now.since(self._start)
        self._start, self._lap = now if first else self._start, now if lap else before
        return now.since(before) if lap else None

    def _read(self) -> Reading:
        counts = self._trainer.ranks.gather((self._tokens, int(self._elements) / 2, self._flops))
        return Reading(time.perf_counter(), (self._trainer.done, *map(sum, zip(*counts, strict=True))))


def _short(value: float) -> str:
    for prefix in "", "k", "M", "G", "T":
        if value < 999.5:
            return f"{value:.3g}{prefix}"
        value /= 1000
    return f"{value:.3g}P"
