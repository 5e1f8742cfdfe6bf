"""SigMF: JSON metadata beside a file of samples, loose or in an archive.

Real writers stray from the schema, so only the fields that rffm uses are checked, under each name that they have had.
"""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AliasChoices, AliasGenerator, BaseModel, ConfigDict, Field, ValidationError

from rffm.config.schema import Number, Whole
from rffm.errors import RecordingError
from rffm.recordings import headerless, limits, screening
from rffm.recordings.archive import members_of
from rffm.recordings.datatype import Given
from rffm.recordings.labels import tidy
from rffm.recordings.recording import Annotation, Capture, Origins, Recording, capture_at
from rffm.recordings.storage import Extent, Mapped

META, DATA = ".sigmf-meta", ".sigmf-data"
ARCHIVES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.bz2", ".sigmf.zip", ".sigmf.tar", ".sigmf.tar.gz")
METAS = (META, ".json", ".meta")  # the last two are SigMF where they have a "global"
ORIGIN = "SigMF metadata"
_OTHER_NAMES = {
    "frequency": ["core:center_frequency", "center_frequency"],
    "sample_rate": ["core:sampling_rate", "sdrangel:sample_rate"],
    "datetime": ["core:time"],
    "freq_lower_edge": ["core:f_lo"],
    "freq_upper_edge": ["core:f_hi"],
    "baseband": ["rffm:baseband"],
}
_LAYOUT = ("num_channels", "dataset", "header_bytes", "trailing_bytes")  # without these, no sample can be found
T = TypeVar("T", bound=BaseModel)


class _Core(BaseModel):
    model_config = ConfigDict(
        alias_generator=AliasGenerator(
            validation_alias=lambda x: AliasChoices(f"core:{x}", f"core_{x}", x, *_OTHER_NAMES.get(x, []))
        ),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )


class Global(_Core):
    datatype: str | None = None
    sample_rate: Annotated[Number, Field(ge=0)] | None = None  # writers leave 0 where they do not know it
    frequency: Number | None = None
    num_channels: Annotated[Whole, Field(ge=1, le=limits.CHANNELS)] = 1
    dataset: str | None = None
    offset: Whole = 0
    trailing_bytes: Whole = 0
    metadata_only: object = False


class CaptureSegment(_Core):
    sample_start: Whole | None = None
    header_bytes: Whole = 0
    frequency: Number | None = None
    baseband: bool = False  # our writer's mark on a frequency of 0 that means unknown
    datetime: object = None
    length: Whole | None = None  # SDRangel gives this in place of a start
    sample_rate: Number | None = None


class AnnotationSegment(_Core, extra="allow"):
    sample_start: Whole | None = None
    sample_count: Whole | None = None
    label: str = ""
    description: object = None  # where labels stood before `core:label`, and where viewers still look
    freq_lower_edge: Number | None = None
    freq_upper_edge: Number | None = None

    @property
    def others(self) -> tuple[tuple[str, str | float], ...]:
        """The other fields that have a namespace and a single value."""
        extra = {**(self.model_extra or {}), "core:description": self.description}.items()
        return tuple((key, value) for key, value in extra if ":" in key and isinstance(value, str | int | float))


class Metadata(NamedTuple):
    info: Global = Global()
    captures: Sequence[CaptureSegment] = ()
    annotations: Sequence[AnnotationSegment] = ()
    faults: Sequence[str] = ()  # what was left out, because it cannot be used


def _metadata(extent: Extent) -> Metadata:
    limits.check_metadata(extent.size)
    text = extent.head(extent.size)
    screening.check_download(text[: screening.HEAD_BYTES])
    try:
        document = json.loads(text, object_pairs_hook=_fields)
        if not isinstance(document, dict):
            raise ValueError("it is no object")
    except (ValueError, RecursionError) as error:
        if any(key.encode() in text for key in ("header_bytes", "trailing_bytes", "num_channels")):
            raise RecordingError(f"its metadata is not JSON in UTF-8: {error}. Correct it") from error
        return Metadata(faults=[f"its metadata is not JSON in UTF-8: {error}"])
    sections = (x for x in (document, *document.values()) if isinstance(x, dict) and "global" in x)  # as in ORACLE
    document, faults = next(sections, {**document, "global": document}), list[str]()
    info = _validated(Global, document["global"], "global", faults) or Global()
    captures = _segments(CaptureSegment, document, "capture", faults)
    return Metadata(info, captures, _segments(AnnotationSegment, document, "annotation", faults), faults[:1])


def _segments(model: type[T], document: dict[str, Any], name: str, faults: list[str]) -> list[T]:
    """Return the usable segments. Writers say "none" with [{}] too, and MATLAB drops the brackets around one."""
    value = document.get(f"{name}s", document.get(name, []))
    segments = enumerate(value if isinstance(value, list) else [value])
    return [x for at, fields in segments if fields != {} and (x := _validated(model, fields, f"{name}s.{at}", faults))]


def _validated(model: type[T], fields: Any, place: str, faults: list[str]) -> T | None:
    """Return the fields without those that cannot be used, or None if the rest means nothing. Adds why to `faults`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        bad = {"".join(map(str, x["loc"][:1])): f"{x['msg']}, not {x['input']!r:.40}" for x in error.errors()}
    for key, cause in bad.items():
        faults.append(f"{place}{key and '.'}{key}: {cause}")
        if key.endswith(_LAYOUT) or (key.endswith("start") and "header_bytes" in str(fields)):
            raise RecordingError(f"{faults[-1]}. Correct the metadata")
    if "" in bad or (model is AnnotationSegment and any(key.endswith(("start", "count")) for key in bad)):
        return None
    return _validated(model, {key: value for key, value in fields.items() if key not in bad}, place, faults)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's fields, without those that are null, and with those of a nested "core" object."""
    fields = dict(pairs)
    for key, value in pairs:
        if value is not fields[key] and value != fields[key]:
            raise ValueError(f"it gives {key:.40} twice, with different values")
    nested = fields.pop("core") if isinstance(fields.get("core"), dict) else {}
    return {key: value for key, value in (nested | fields).items() if value is not None}


def metadata_of(data: Path) -> Path | None:
    """Return the metadata that lies beside a file under its stem or its whole name, and describes it."""
    stems = os.path.splitext(data)[0], str(data)  # noqa: PTH122  (a Path for each name doubles the time of a search)
    names = (stem + end for end in (META.upper(), *METAS) for stem in stems)
    for meta in map(Path, filter(os.path.isfile, names)):
        extent = screening.extent_of(meta)
        if meta.suffix.lower() != META and b'"global"' not in extent.head(limits.METADATA_BYTES):
            continue
        if _dataset(_metadata(extent), meta.name, lambda name: data.with_name(name).exists()) == data.name:
            return meta
    return None


def _dataset(metadata: Metadata, meta: str, exists: Callable[[str], bool]) -> str | None:
    """Return the name of the data file: the stated one, else the usual one, else the only capture of the same stem."""
    stem, stated = meta.rpartition(".")[0], (metadata.info.dataset or "").replace("\\", "/").rpartition("/")[2]
    for name in stated, stem + DATA, stem + DATA.upper():
        if name.strip(".") and name.isprintable() and exists(name):
            return name
    extensions = ("", *headerless.UNTYPED, *headerless.DATATYPES)
    found = [name for extension in extensions if stem.strip(".") and exists(name := stem + extension)]
    return found[0] if len(found) == 1 else None


def _missing(metadata: Metadata, meta: str) -> RecordingError:
    if metadata.info.metadata_only is True:
        return screening.NoSamplesError("it is marked core:metadata_only, so it has no samples", "metadata only")
    name = metadata.info.dataset or meta.rpartition(".")[0] + DATA
    return RecordingError(
        f"its data file, {name:.80}, is missing. Put it in the same folder as the metadata, or name it in core:dataset"
    )


def read_pair(path: Path, given: Given) -> list[Recording]:
    """Read the pair of which `path` is either file."""
    if (meta := path if path.suffix.lower() in METAS else metadata_of(path)) is None:
        if path.with_suffix(META).exists():
            raise RecordingError(f"{path.stem}{META} describes another file. Correct its core:dataset")
        fault = f"its metadata, {path.stem}{META}, is missing from its folder"
        return _recordings(path, Metadata(faults=[fault]), screening.extent_of(path), given)
    metadata = _metadata(screening.extent_of(meta))
    if (name := _dataset(metadata, meta.name, lambda name: meta.with_name(name).is_file())) is None:
        raise _missing(metadata, meta.name)
    return _recordings(data := meta.with_name(name), metadata, screening.extent_of(data), given)


def read_archive(path: Path, given: Given) -> list[Recording]:
    members, recordings, described = members_of(path, zipped=path.suffix.lower() == ".zip"), [], set()
    for meta in sorted(PurePosixPath(name) for name in members if name.endswith(META)):
        try:
            metadata = _metadata(members[str(meta)])
            if (name := _dataset(metadata, meta.name, lambda x, at=meta.parent: str(at / x) in members)) is None:  # type: ignore[misc]
                raise RecordingError(str(_missing(metadata, meta.name)))
            described.add(data := str(meta.with_name(name)))
            recordings += _recordings(path, metadata, members[data], given, str(meta).removesuffix(META))
        except RecordingError as error:
            raise RecordingError(f"{meta}: {error}") from error
    if orphans := [name for name in members if name.endswith(DATA) and name not in described]:
        raise RecordingError(f"the metadata of {orphans[0]} is missing. Pack the two files together")
    if not recordings:
        raise RecordingError(f"it holds no {META} file. Unpack it, and give the folder")
    return recordings


def _recordings(
    path: Path, metadata: Metadata, data: Extent, given: Given, member: str | None = None
) -> list[Recording]:
    """Return a recording for each channel. Given the datatype, metadata that cannot be used is only a warning."""
    info, segments, faults = metadata.info, metadata.captures or [CaptureSegment()], list(metadata.faults)
    if not (info.datatype or given.datatype):
        raise _fault([*faults, "its metadata has no core:datatype"][0])
    rates = {own for segment in segments if (own := segment.sample_rate or 0) > 0}
    if len(rates) > 1:
        raise RecordingError("its captures have different sample rates. Split it into a recording for each")
    (parsed, origin), channels = given.choose(info.datatype, ORIGIN), info.num_channels
    if segments[0].header_bytes:  # which may be anything, text included
        screening.check_download(data.head(screening.HEAD_BYTES))
    else:
        screening.check_bare(data)
    total = parsed.count(data.size - info.trailing_bytes - sum(s.header_bytes for s in segments), channels)
    try:
        starts, first_index = _starts(segments, info.offset, total)
    except RecordingError as error:
        if any(segment.header_bytes for segment in segments):
            raise
        faults.append(str(error))
        segments, starts, first_index = [CaptureSegment()], [0], info.offset

    captures = [Capture(0, starts[0])] if starts[0] else []  # samples before the first capture have no frequency
    runs, headers = [(data.offset, starts[0])], 0
    for segment, start, end in zip(segments, starts, [*starts[1:], total], strict=True):
        headers += segment.header_bytes
        if segment.header_bytes:
            runs.append((data.offset + headers + start * channels * parsed.sample_bytes, 0))
        runs[-1] = (runs[-1][0], runs[-1][1] + end - start)
        if end > start:
            frequency = info.frequency if segment.frequency is None else segment.frequency
            captures.append(Capture(start, end - start, None if segment.baseband else frequency))
    try:
        annotations, warnings = _annotations(metadata, captures, first_index, total)
    except RecordingError as error:
        faults.append(str(error))
        annotations, warnings = (), ()

    rate, tuned = info.sample_rate or min(rates, default=None), any(x.center_frequency is not None for x in captures)
    datetimes = {at: x.datetime for x, at in zip(segments, starts, strict=True) if isinstance(x.datetime, str)}
    if info.dataset and not member and PurePosixPath(info.dataset).name != path.name:
        warnings += (f"its core:dataset, {info.dataset:.80}, is not beside it, so the file of its own stem is read",)
    recordings = [
        Recording(
            path,
            "SigMF",
            parsed,
            Mapped(
                data.file, parsed.component, [(at + channel * parsed.sample_bytes, n) for at, n in runs if n], channels
            ),
            tuple(captures),
            Origins(origin, ORIGIN if rate else None, ORIGIN if tuned else None),
            rate,
            annotations=annotations,
            datetimes=datetimes,
            member=member,
            channel=channel if channels > 1 else None,
            warnings=(*warnings, *(f"{fault}. It is read without that part" for fault in faults)),
        )
        for channel in range(channels)
    ]
    screening.check_floats(recordings[0])
    if faults and given.datatype != parsed:
        raise _fault(faults[0])
    return recordings


def _fault(text: str) -> RecordingError:
    return RecordingError(f"{text}. Correct that, or give the datatype to read the samples without it")


def _starts(segments: Sequence[CaptureSegment], offset: int, total: int) -> tuple[list[int], int]:
    """Return where in the file each capture starts, and the index that the captures give to its first sample."""
    indices: list[int] = []
    following: int | None = offset
    for number, segment in enumerate(segments):
        if (start := following if segment.sample_start is None else segment.sample_start) is None:
            raise RecordingError(f"capture {number} has no core:sample_start")
        indices.append(start)
        following = None if segment.length is None else start + segment.length
    if indices != sorted(indices):
        raise RecordingError("its captures are not in order of core:sample_start")
    # Indices are absolute by the spec. Writers that count from the file's start show it by starting before the offset.
    first_index = offset if indices[0] >= offset else 0
    if indices[-1] - first_index > total:
        raise _cut_short("a capture", indices[-1] - first_index, total)
    return [index - first_index for index in indices], first_index


def _origin_of_annotations(metadata: Metadata, first_index: int, total: int) -> int:
    """Return the index that the annotations give to the file's first sample: `core:offset`, or 0 as some writers do."""
    offset = metadata.info.offset
    spans = [(x.sample_start, x.sample_count or 1) for x in metadata.annotations if x.sample_start is not None]
    touching = [at for at in {offset, 0} if all(at < start + count and start < at + total for start, count in spans)]
    if not spans or (first_index == offset and offset in touching):  # all of it follows the spec
        return first_index
    inside = [at for at in touching if all(at <= start and start + count <= at + total for start, count in spans)]
    if len(fitting := inside or touching) > 1:
        raise RecordingError(
            f"its first capture starts before core:offset, {offset:,}, so its annotations may count from there or from "
            "0. Remove core:offset if they count from the start of the file, or add it to the captures' starts"
        )
    return fitting[0] if fitting else first_index


def _annotations(
    metadata: Metadata, captures: list[Capture], first_index: int, total: int
) -> tuple[tuple[Annotation, ...], tuple[str, ...]]:
    annotations, outside, first_index = [], 0, _origin_of_annotations(metadata, first_index, total)
    for number, segment in enumerate(metadata.annotations):
        if segment.sample_start is None and len(metadata.annotations) > 1:  # a lone one is about the whole recording
            raise RecordingError(f"annotation {number} has no core:sample_start")
        if (start := 0 if segment.sample_start is None else segment.sample_start - first_index) > total:
            raise _cut_short("an annotation", start, total)
        if segment.sample_count is None:  # by the spec, it lasts as long as its capture
            capture = capture_at(captures, max(start, 0))
            end = capture.start + capture.length
        else:
            end = start + segment.sample_count
        outside += start < 0 or end > total
        start, end = max(start, 0), min(end, total)
        low, high = segment.freq_lower_edge, segment.freq_upper_edge
        bandwidth = high - low if low is not None and high is not None and high > low else None
        label = tidy(segment.label) or tidy(segment.description if isinstance(segment.description, str) else "")
        if end > start:
            middle = None if low is None or bandwidth is None else low + bandwidth / 2
            annotations.append(Annotation(start, end - start, label or None, bandwidth, segment.others, middle))
    warning = f"{outside:,} of its annotations reach outside its samples, and are trimmed. Is the data cut short?"
    return tuple(annotations), (warning,) if outside else ()


def _cut_short(what: str, start: int, total: int) -> RecordingError:
    return RecordingError(
        f"{what} starts at sample {start:,} of {total:,}: the data is cut short or of another datatype, or core:offset "
        "is wrong"
    )
