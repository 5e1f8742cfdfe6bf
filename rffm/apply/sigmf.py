"""A recording with predicted labels, as a SigMF pair that inspectrum and IQEngine open."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from rffm.apply.outputs import unused
from rffm.recordings import Recording
from rffm.recordings.storage import Mapped

SHOWN_TYPES = ("cf32_le", "ci32_le", "ci16_le", "ci8", "cu8")  # those that inspectrum reads
BLOCK = 1 << 20


class Segment(NamedTuple):
    start: int
    end: int
    label: str | int
    confidence: float
    stretch: int


def write_annotated(recording: Recording, segments: Iterable[Segment], folder: Path) -> None:
    name = re.sub(r"[^\w-]+", "_", f"{recording.path.stem} {recording.part}".strip())[:60]
    data = unused(folder / name, ".sigmf-data")
    described = {
        "core:datatype": _link_or_copy(recording, data),
        "core:sample_rate": recording.sample_rate,
        "core:version": "1.2.0",
        "core:description": f"{recording.path.name}, with labels that a model predicted.",
        "core:extensions": [{"name": "rffm", "version": "1.0.0", "optional": True}],
    }
    captures = [
        _known({"core:sample_start": x.start, "core:frequency": x.center_frequency}) for x in recording.captures
    ]
    with data.with_suffix(".sigmf-meta").open("x") as file:  # an annotation at a time, since there may be millions
        file.write(f'{{"global": {json.dumps(_known(described))},\n"captures": {json.dumps(captures)},\n')
        file.write('"annotations": [')
        for i, segment in enumerate(segments):
            file.write(f"{',' * (i > 0)}\n{json.dumps(_annotation(recording, segment))}")
        file.write("\n]}\n")


def _link_or_copy(recording: Recording, data: Path) -> str:
    """Viewers want bare samples under the metadata's name. Returns their datatype."""
    storage, datatype, size = recording.storage, recording.datatype, len(recording)
    shown = datatype.name in SHOWN_TYPES
    in_place = isinstance(storage, Mapped) and storage.file == recording.path
    if shown and in_place and recording.path.stat().st_size == size * datatype.sample_bytes:
        data.symlink_to(recording.path.resolve())
    else:
        with data.open("xb") as file:
            for start in range(0, size, BLOCK):
                file.write((recording.stored if shown else recording.read)(start, min(BLOCK, size - start)).tobytes())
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
