"""A recording with predicted labels, as a SigMF pair."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rffm.apply.segments import Segment
from rffm.files import unused
from rffm.recordings import Recording, write_sigmf


def annotating(segments: Iterable[Segment], recording: Recording, folder: Path, name: str) -> Iterator[Segment]:
    """Write the pair as the segments pass through, since there may be millions."""
    described = {"core:description": f"{recording}, with labels that a model predicted."}
    with write_sigmf(unused(folder, name, ".sigmf-data"), recording, described) as annotations:
        for segment in segments:
            fields = {
                "core:comment": f"confidence {segment.confidence:.2f}",
                "core:generator": "rffm predict",
                "rffm:confidence": round(segment.confidence, 4),
            }
            annotations.add(segment.start, segment.end - segment.start, str(segment.label), fields)
            yield segment
