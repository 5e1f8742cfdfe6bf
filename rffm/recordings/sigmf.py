"""SigMF: JSON metadata beside a file of samples, loose or in an archive."""

from bisect import bisect_right
from operator import attrgetter
from pathlib import Path, PurePosixPath

from rffm.errors import RecordingError
from rffm.recordings import screening
from rffm.recordings.archive import members_of
from rffm.recordings.datatype import Given
from rffm.recordings.recording import Annotation, Capture, Origins, Recording
from rffm.recordings.sigmf_metadata import CaptureSegment, Metadata, read_metadata
from rffm.recordings.storage import Extent, Mapped

META, DATA = ".sigmf-meta", ".sigmf-data"
ARCHIVES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.bz2", ".sigmf.zip")
ORIGIN = "SigMF metadata"


def read_pair(path: Path, given: Given) -> list[Recording]:
    """`path` is either file of the pair."""
    meta = path.with_suffix(META)
    if not meta.exists():
        raise RecordingError(f"its metadata, {meta.name}, is missing. Put the two files in one folder")
    metadata = read_metadata(screening.whole(meta))
    data = path.with_name(_dataset(metadata, meta.name))
    if path not in (meta, data):
        raise RecordingError(f"{meta.name} describes {data.name}, and not this file. Correct its core:dataset")
    if not data.exists():
        raise _missing(data.name)
    return _recordings(data, metadata, screening.whole(data), given)


def describes(path: Path) -> bool:
    """Whether metadata of the same stem names this file as its dataset."""
    meta = path.with_suffix(META)
    return meta.is_file() and read_metadata(screening.whole(meta)).info.dataset == path.name


def read_archive(path: Path, given: Given) -> list[Recording]:
    members, recordings, described = members_of(path, zipped=path.suffix.lower() == ".zip"), [], set()
    for name in sorted(name for name in members if name.endswith(META)):
        try:
            metadata, meta = read_metadata(members[name]), PurePosixPath(name)
            described.add(data := str(meta.with_name(_dataset(metadata, meta.name))))
            if data not in members:
                raise _missing(data)
            recordings += _recordings(path, metadata, members[data], given, name.removesuffix(META))
        except RecordingError as error:
            raise RecordingError(f"{name}: {error}") from error
    if orphans := [name for name in members if name.endswith(DATA) and name not in described]:
        raise RecordingError(f"the metadata of {orphans[0]} is missing. Pack the two files together")
    if not recordings:
        raise RecordingError(f"it holds no {META} file. Unpack it, and give the folder")
    return recordings


def _missing(name: str) -> RecordingError:
    return RecordingError(f"its data file, {name}, is missing. Put it beside the metadata, or name it in core:dataset")


def _dataset(metadata: Metadata, meta: str) -> str:
    name = metadata.info.dataset or meta.removesuffix(META) + DATA
    if Path(name).name != name or not name.isprintable():
        raise RecordingError(f"core:dataset must name a file in the same folder, not {name!r:.80}")
    return name


def _recordings(
    path: Path, metadata: Metadata, data: Extent, given: Given, member: str | None = None
) -> list[Recording]:
    """One for each channel."""
    info, segments = metadata.info, metadata.captures or [CaptureSegment.model_validate({})]
    if len({segment.sample_rate for segment in segments} - {None}) > 1:
        raise RecordingError("its captures have different sample rates. Split it into a recording for each")
    if not (info.datatype or given.datatype):
        raise RecordingError("its metadata has no core:datatype. Add it to `global`, or give the datatype")
    (parsed, origin), channels = given.choose(info.datatype, ORIGIN), info.num_channels
    # A dataset with a header may start with anything, text included.
    check = screening.check_download if segments[0].header_bytes else screening.check_bare
    check(data.head(screening.HEAD_BYTES))
    total = parsed.count(data.size - info.trailing_bytes - sum(s.header_bytes for s in segments), channels)
    starts, first_index = _starts(segments, info.offset, total)

    captures = [Capture(0, starts[0])] if starts[0] else []  # samples before the first capture have no frequency
    runs, headers = [(data.offset, starts[0])], 0
    for segment, start, end in zip(segments, starts, [*starts[1:], total], strict=True):
        headers += segment.header_bytes
        if segment.header_bytes:
            runs.append((data.offset + headers + start * channels * parsed.sample_bytes, 0))
        runs[-1] = (runs[-1][0], runs[-1][1] + end - start)
        if end > start:
            captures.append(Capture(start, end - start, None if segment.baseband else segment.frequency))

    annotations, warnings = _annotations(metadata, captures, first_index, total)
    datetimes = {start: x.datetime for x, start in zip(segments, starts, strict=True) if isinstance(x.datetime, str)}
    tuned = any(capture.center_frequency is not None for capture in captures)
    origins = Origins(origin, ORIGIN if info.sample_rate else None, ORIGIN if tuned else None)
    recordings = []
    for channel in range(channels):
        shifted = [(offset + channel * parsed.sample_bytes, count) for offset, count in runs if count]
        recordings.append(
            Recording(
                path,
                "SigMF",
                parsed,
                Mapped(data.file, parsed.component, shifted, channels),
                tuple(captures),
                origins,
                info.sample_rate,
                annotations=annotations,
                datetimes=datetimes,
                member=member,
                channel=channel if channels > 1 else None,
                warnings=warnings,
            )
        )
    screening.check_floats(recordings[0])
    return recordings


def _starts(segments: list[CaptureSegment], offset: int, total: int) -> tuple[list[int], int]:
    """Where in the file each capture starts, and the index that the metadata gives to the file's first sample."""
    indices: list[int] = []
    following: int | None = offset
    for number, segment in enumerate(segments):
        if (start := following if segment.sample_start is None else segment.sample_start) is None:
            raise RecordingError(f"capture {number} has no core:sample_start. Add it to the metadata")
        indices.append(start)
        following = None if segment.length is None else start + segment.length
    if indices != sorted(indices):
        raise RecordingError("its captures are not in order of core:sample_start. Correct the metadata")
    # Indices are absolute by the spec. Writers that count from the file's start show it by starting before the offset.
    first_index = offset if indices[0] >= offset else 0
    if indices[-1] - first_index > total:
        raise _cut_short("a capture", indices[-1] - first_index, total)
    return [index - first_index for index in indices], first_index


def _annotations(
    metadata: Metadata, captures: list[Capture], first_index: int, total: int
) -> tuple[tuple[Annotation, ...], tuple[str, ...]]:
    annotations, outside = [], 0
    for segment in metadata.annotations:
        if (start := segment.sample_start - first_index) > total:
            raise _cut_short("an annotation", start, total)
        if segment.sample_count is None:  # by the spec, it lasts as long as its capture
            capture = captures[bisect_right(captures, max(start, 0), key=attrgetter("start")) - 1]
            end = capture.start + capture.length
        else:
            end = start + segment.sample_count
        outside += start < 0 or end > total
        start, end = max(start, 0), min(end, total)
        low, high = segment.freq_lower_edge, segment.freq_upper_edge
        bandwidth = high - low if low is not None and high is not None and high > low else None
        if end > start:
            annotations.append(Annotation(start, end - start, segment.label or None, bandwidth, segment.others))
    warning = f"{outside:,} of its annotations reach outside its samples, and are trimmed. Is the data cut short?"
    return tuple(annotations), (warning,) if outside else ()


def _cut_short(what: str, start: int, total: int) -> RecordingError:
    return RecordingError(
        f"{what} starts at sample {start:,} of {total:,}: the data is cut short, or of another type. "
        "Copy it again, or correct the metadata"
    )
