"""SigMF: JSON metadata beside a file of samples, loose or in an archive."""

import json
import unicodedata
from bisect import bisect_right
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rffm.config.schema import Number, Positive, Whole
from rffm.errors import RecordingError
from rffm.recordings import limits, screening
from rffm.recordings.archive import members_of
from rffm.recordings.datatype import Given
from rffm.recordings.recording import Annotation, Capture, Origins, Recording
from rffm.recordings.storage import Extent, Mapped

T = TypeVar("T")


def tidy(label: str) -> str:
    """Labels that look the same must be one class."""
    return " ".join(unicodedata.normalize("NFC", label).replace("\0", " ").split())


def _segments(value: object) -> object:
    """Writers say "none" with null and [{}] too, and MATLAB's jsonencode drops the brackets around a single one."""
    value = [] if value is None else [value] if isinstance(value, dict) else value
    return [segment for segment in value if segment != {}] if isinstance(value, list) else value


Label = Annotated[str, AfterValidator(tidy)]
Segments = Annotated[list[T], BeforeValidator(_segments)]


class _Core(BaseModel):
    model_config = ConfigDict(alias_generator="core:{}".format, allow_inf_nan=False, coerce_numbers_to_str=True)


class Global(_Core):
    datatype: str | None = None
    sample_rate: Positive | None = None
    num_channels: Annotated[Whole, Field(ge=1, le=limits.CHANNELS)] = 1
    dataset: str | None = None
    offset: Whole = 0
    trailing_bytes: Whole = 0


class CaptureSegment(_Core):
    sample_start: Whole | None = None
    header_bytes: Whole = 0
    frequency: Number | None = None
    baseband: bool = Field(False, alias="rffm:baseband")  # our writer's mark on a frequency of 0 that means unknown
    datetime: object = None
    length: Whole | None = None  # SDRangel gives this in place of a start
    sample_rate: Number | None = Field(None, alias="sdrangel:sample_rate")


class AnnotationSegment(_Core, extra="allow"):
    sample_start: Whole
    sample_count: Whole | None = None
    label: Label | None = None
    freq_lower_edge: Number | None = None
    freq_upper_edge: Number | None = None

    @property
    def others(self) -> tuple[tuple[str, str | float], ...]:
        """The other fields that have a namespace and a single value."""
        extra = (self.model_extra or {}).items()
        return tuple((key, value) for key, value in extra if ":" in key and isinstance(value, str | int | float))


class Metadata(BaseModel):
    info: Global = Field(alias="global")
    captures: Segments[CaptureSegment] = []
    annotations: Segments[AnnotationSegment] = []


def read_metadata(extent: Extent) -> Metadata:
    limits.check_metadata(extent.size)
    text = extent.head(extent.size)
    screening.check_download(text[: screening.HEAD_BYTES])
    try:
        return Metadata.model_validate(json.loads(text, object_pairs_hook=_unambiguous))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its metadata"
        found = "" if first["type"] == "missing" else f", not {first['input']!r:.40}"
        raise RecordingError(f"{where}: {first['msg']}{found}. Correct the .sigmf-meta") from error
    except (ValueError, RecursionError) as error:
        raise RecordingError(f"its metadata is not JSON in UTF-8: {error}. Correct the .sigmf-meta") from error


def _unambiguous(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    for key, value in pairs:
        if value is not fields[key] and value != fields[key]:
            raise RecordingError(f"its metadata gives {key:.40} twice, with different values. Remove one")
    return fields


META, DATA = ".sigmf-meta", ".sigmf-data"
ARCHIVES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.bz2", ".sigmf.zip")
ORIGIN = "SigMF metadata"


def read_pair(path: Path, given: Given) -> list[Recording]:
    """`path` is either file of the pair."""
    meta = path.with_suffix(META)
    if not meta.exists():
        raise RecordingError(f"its metadata, {meta.name}, is missing. Put the two files in one folder")
    metadata = read_metadata(screening.extent_of(meta))
    data = path.with_name(_dataset(metadata, meta.name))
    if path not in (meta, data):
        raise RecordingError(f"{meta.name} describes {data.name}, and not this file. Correct its core:dataset")
    if not data.exists():
        raise _missing(data.name)
    return _recordings(data, metadata, screening.extent_of(data), given)


def describes(path: Path) -> bool:
    """Whether metadata of the same stem names this file as its dataset."""
    meta = path.with_suffix(META)
    return meta.is_file() and read_metadata(screening.extent_of(meta)).info.dataset == path.name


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
