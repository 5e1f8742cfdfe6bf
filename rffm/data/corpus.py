"""The recordings that a run's settings name."""

import warnings
from collections.abc import Iterable, Iterator

from rffm.config import DataConfig, SourceConfig
from rffm.data.contents import is_constant
from rffm.errors import RecordingError, listed
from rffm.recordings import Recording, RecordingWarning
from rffm.recordings.finding import Survey, survey

MOST_SCANNED_SAMPLES, SCAN_BLOCK = 1 << 28, 1 << 18
NOTHING_TO_LEARN = "there is nothing to learn from"


def open_corpus(config: DataConfig) -> dict[Recording, SourceConfig]:
    """Return the recordings of each source, and then of `data.paths`, with their source. Lists all problems at once."""
    force = None if config.replace_metadata else False
    searches = [
        (source, survey(source.path, source.datatype or config.datatype, force=None if source.datatype else False))
        for source in config.sources
    ]
    if config.paths:
        taken = [x.path for _, found in searches for x in found.recordings]
        rest = survey(config.paths, config.datatype, force=False if searches else force, skip=taken)
        searches.append((SourceConfig(path="."), rest))
    sources = {x: source for source, found in searches for x in found.recordings}
    general = survey(sources, None, config.sample_rate, config.center_frequency, config.bandwidth, force=force)

    owners: dict[object, SourceConfig] = {}
    problems = [problem for _, found in searches for problem in found.problems]
    for x, source in sources.items():
        if (owner := owners.setdefault(x.group, source)) is not source:
            problems.append(f"data.sources: {x.path} is in both {owner.path} and {source.path}")
    notes = [note for _, found in searches for note in found.notes]
    recordings = Survey(general.recordings, [*problems, *_non_finite(sources)], [*notes, *general.notes]).check()
    constant = dict.fromkeys(filter(is_constant, recordings) if config.skip != "nothing" else ())
    if len(constant) == len(recordings):
        advice = "Check the receiver, its gain and the datatype"
        raise RecordingError(f"{NOTHING_TO_LEARN}: every recording is constant: {listed(constant, 5)}. {advice}")
    if constant:
        warnings.warn(f"these recordings are constant, and left out: {listed(constant, 5)}", RecordingWarning, 3)
    return {
        x.with_metadata(source.sample_rate, source.center_frequency, source.bandwidth): source
        for x, source in zip(recordings, sources.values(), strict=True)
        if x not in constant
    }


def _non_finite(recordings: Iterable[Recording]) -> Iterator[str]:
    """Read through the float files, smallest first, for as long as that is quick."""
    budget = MOST_SCANNED_SAMPLES
    for recording in sorted((x for x in recordings if x.datatype.component.kind == "f"), key=len):
        if (budget := budget - len(recording)) < 0:
            return
        try:
            for start in range(0, len(recording), SCAN_BLOCK):
                recording.read(start, min(SCAN_BLOCK, len(recording) - start))
        except RecordingError as error:
            yield str(error)
