"""The SigMF writer. inspectrum and IQEngine open what it writes."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rffm.recordings.recording import Capture, Recording, capture_at
from rffm.recordings.sigmf import DATA, META
from rffm.recordings.storage import Mapped

VIEWABLE = ("cf32_le", "ci32_le", "ci16_le", "ci8", "cu8")  # the datatypes that inspectrum reads
FULL_BAND = 0.45  # of the sample rate, each way: inspectrum draws a label above its box, and needs room for it


class Annotator:
    """Writes annotations as they come, since there may be millions. Add them in order of their starts."""

    def __init__(self, file: IO[str], captures: Sequence[Capture], sample_rate: float | None) -> None:
        self._file, self._captures, self._rate, self._separator = file, captures, sample_rate, "\n"

    def add(
        self,
        start: int,
        length: int,
        label: str,
        fields: Mapping[str, Any] | None = None,
        band: tuple[float, float] | None = None,
    ) -> None:
        """`band` is in Hz from the center frequency. It defaults to the full band, where the rate is known."""
        entry = {"core:sample_start": start, "core:sample_count": length, "core:label": label, **(fields or {})}
        if edges := band or (self._rate and (-FULL_BAND * self._rate, FULL_BAND * self._rate)):
            center = capture_at(self._captures, start).center_frequency or 0
            entry |= {"core:freq_lower_edge": center + edges[0], "core:freq_upper_edge": center + edges[1]}
        self._file.write(self._separator + json.dumps(entry))
        self._separator = ",\n"


@contextlib.contextmanager
def write_sigmf(
    path: Path,
    samples: Recording | Iterable[np.ndarray],
    fields: Mapping[str, Any] | None = None,
    captures: Sequence[Capture] = (Capture(0, 0),),
    sample_rate: float | None = None,
) -> Iterator[Annotator]:
    """Write a new SigMF pair, of which `path` is either file, and yield the means to annotate it.

    `samples` is blocks of complex samples, or a recording, which brings its own captures and sample rate and is linked
    where it can be. `fields` are added to `global`.
    """
    data, datetimes = path.with_suffix(DATA), {}
    if isinstance(samples, Recording):
        captures, sample_rate, datetimes = samples.captures, samples.sample_rate, samples.datetimes
        datatype = _link_or_copy(samples, data)
    else:
        datatype = "cf32_le"
        with data.open("xb") as binary:
            binary.writelines(np.ascontiguousarray(block, "<c8").data for block in samples)
    info = {
        "core:datatype": datatype,
        "core:version": "1.2.0",
        "core:extensions": [{"name": "rffm", "version": "1.0.0", "optional": True}],
        **({"core:sample_rate": sample_rate} if sample_rate else {}),
        **(fields or {}),
    }
    # IQEngine can place no box in a capture without a frequency. The mark keeps that 0 unknown to our reader.
    unknown = {"core:frequency": 0, "rffm:baseband": True} if sample_rate else {}
    segments = [
        {"core:sample_start": x.start}
        | (unknown if x.center_frequency is None else {"core:frequency": x.center_frequency})
        | ({"core:datetime": datetimes[x.start]} if x.start in datetimes else {})
        for x in captures
    ]
    with path.with_suffix(META).open("x") as file:
        file.write(f'{{"global": {json.dumps(info)},\n"captures": {json.dumps(segments)},\n"annotations": [')
        yield Annotator(file, captures, sample_rate)
        file.write("\n]}\n")


def _link_or_copy(recording: Recording, data: Path) -> str:
    """Put bare samples at `data`, as viewers want them, and return their datatype."""
    storage, datatype, size = recording.storage, recording.datatype, len(recording)
    viewable = datatype.name in VIEWABLE
    in_place = isinstance(storage, Mapped) and storage.file == recording.path
    if viewable and in_place and recording.path.stat().st_size == size * datatype.sample_bytes:
        with contextlib.suppress(OSError):  # FAT and some network file systems have no links
            data.symlink_to(recording.path.resolve())
            return datatype.name
    with data.open("xb") as file:
        file.writelines((block if viewable else datatype.decode(block)).data for block in recording.blocks())
    return datatype.name if viewable else "cf32_le"
