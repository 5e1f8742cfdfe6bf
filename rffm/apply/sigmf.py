"""A recording with predicted labels, as a SigMF pair that inspectrum and IQEngine open."""

import contextlib
import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rffm.apply.segments import Segment
from rffm.files import unused
from rffm.recordings import Recording
from rffm.recordings.storage import Mapped

SHOWN_TYPES = ("cf32_le", "ci32_le", "ci16_le", "ci8", "cu8")  # those that inspectrum reads
BLOCK = 1 << 18
LONGEST_NAME = 200  # in bytes


def names_of(recordings: list[Recording]) -> dict[Recording, str]:
    """Each one's own name, after its folder's where another file has that name too."""
    files, names = Counter(path.stem for path in {recording.path for recording in recordings}), {}
    for recording in recordings:
        folder = recording.path.parent.name if files[recording.path.stem] > 1 else ""
        words = dict.fromkeys([folder, recording.path.stem, *recording.part.split("/")])  # an archive repeats its name
        name = re.sub(r"[^\w-]+", "_", " ".join(filter(None, words)))
        names[recording] = name.encode()[:LONGEST_NAME].decode(errors="ignore")
    return names


def annotating(segments: Iterable[Segment], recording: Recording, folder: Path, name: str) -> Iterator[Segment]:
    """Write the pair as the segments pass through, since there may be millions."""
    data = unused(folder, name, ".sigmf-data")
    described = {
        "core:datatype": _link_or_copy(recording, data),
        "core:sample_rate": recording.sample_rate,
        "core:version": "1.2.0",
        "core:description": f"{recording}, with labels that a model predicted.",
        "core:extensions": [{"name": "rffm", "version": "1.0.0", "optional": True}],
    }
    captures = [
        _known({"core:sample_start": x.start, "core:frequency": x.center_frequency}) for x in recording.captures
    ]
    with data.with_suffix(".sigmf-meta").open("x") as file:
        file.write(f'{{"global": {json.dumps(_known(described))},\n"captures": {json.dumps(captures)},\n')
        file.write('"annotations": [')
        separator = "\n"
        for segment in segments:
            file.write(separator + json.dumps(_annotation(recording, segment)))
            separator = ",\n"
            yield segment
        file.write("\n]}\n")


def _link_or_copy(recording: Recording, data: Path) -> str:
    """Viewers want bare samples under the metadata's name. Returns their datatype."""
    storage, datatype, size = recording.storage, recording.datatype, len(recording)
    shown = datatype.name in SHOWN_TYPES
    in_place = isinstance(storage, Mapped) and storage.file == recording.path
    if shown and in_place and recording.path.stat().st_size == size * datatype.sample_bytes:
        with contextlib.suppress(OSError):  # FAT and some network file systems have no links
            data.symlink_to(recording.path.resolve())
            return datatype.name
    with data.open("xb") as file:
        for start in range(0, size, BLOCK):
            block = np.empty((min(BLOCK, size - start), 2), datatype.component)
            recording.copy_stored(block, start)
            file.write((block if shown else datatype.decode(block)).data)
    return datatype.name if shown else "cf32_le"


def _annotation(recording: Recording, segment: Segment) -> dict[str, Any]:
    """A viewer draws a box between the edges, and a model has seen the whole band."""
    capture = recording.captures[bisect_right(recording.captures, segment.start, key=lambda x: x.start) - 1]
    center, half = capture.center_frequency or 0, (recording.sample_rate or 0) / 2
    return {
        "core:sample_start": segment.start,
        "core:sample_count": segment.end - segment.start,
        "core:label": str(segment.label),
        "core:comment": f"confidence {segment.confidence:.2f}",
        "core:generator": "rffm predict",
        "rffm:confidence": round(segment.confidence, 4),
    } | ({"core:freq_lower_edge": center - half, "core:freq_upper_edge": center + half} if half else {})


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
