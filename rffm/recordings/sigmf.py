"""SigMF pairs: JSON metadata beside a file of samples."""

import json
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from rffm.config.schema import Number, Positive
from rffm.errors import RecordingError
from rffm.recordings.datatype import Datatype
from rffm.recordings.recording import Capture, Recording, data_size, whole_samples

META, DATA = ".sigmf-meta", ".sigmf-data"
MAX_METADATA_BYTES = 64 << 20


class _Core(BaseModel):
    """Only the fields that we use are checked: real writers stray from the schema elsewhere."""

    model_config = ConfigDict(alias_generator="core:{}".format, allow_inf_nan=False)


class _Global(_Core):
    datatype: str
    sample_rate: Positive | None = None
    num_channels: int = 1
    dataset: str | None = None
    offset: NonNegativeInt = 0
    trailing_bytes: NonNegativeInt = 0


class _Capture(_Core):
    sample_start: NonNegativeInt = 0
    header_bytes: NonNegativeInt = 0
    frequency: Number | None = None


class _Metadata(BaseModel):
    info: _Global = Field(alias="global")
    captures: list[_Capture] = []


def open_sigmf(path: Path, datatype: str | None) -> Recording:
    """`path` is either file of the pair."""
    metadata = _read_metadata(path.with_suffix(META))
    info = metadata.info
    if info.num_channels != 1:
        raise RecordingError(f"it interleaves {info.num_channels} channels, and rffm reads only one")
    if info.dataset and (Path(info.dataset).name != info.dataset or "\0" in info.dataset):
        raise RecordingError(f"core:dataset must name a file in the same folder, not {info.dataset!r:.80}")
    parsed = Datatype.parse(datatype or info.datatype)
    data = path.with_name(info.dataset) if info.dataset else path.with_suffix(DATA)
    return Recording(data, parsed, _captures(metadata, parsed, data_size(data)), info.sample_rate)


def dataset_of(path: Path) -> str | None:
    return _read_metadata(path.with_suffix(META)).info.dataset


def _read_metadata(path: Path) -> _Metadata:
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise RecordingError(f"its metadata is over the limit of {MAX_METADATA_BYTES >> 20} MiB")
    try:
        return _Metadata.model_validate(json.loads(path.read_bytes(), object_pairs_hook=_unambiguous))
    except ValidationError as error:
        first = error.errors()[0]
        raise RecordingError(f"{'.'.join(map(str, first['loc'])) or 'its metadata'}: {first['msg']}") from error
    except (ValueError, RecursionError) as error:
        raise RecordingError(f"its metadata is not JSON: {error}") from error


def _unambiguous(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    for key, value in pairs:
        if value is not fields[key] and value != fields[key]:
            raise RecordingError(f"its metadata gives {key} twice, with different values")
    return fields


def _captures(metadata: _Metadata, datatype: Datatype, size: int) -> tuple[Capture, ...]:
    listed, offset = metadata.captures or [_Capture()], metadata.info.offset
    total = whole_samples(size - metadata.info.trailing_bytes - sum(c.header_bytes for c in listed), datatype)
    # Indices are absolute by the spec. Writers that count from the file's start show it by starting before the offset.
    origin = offset if listed[0].sample_start >= offset else 0
    starts = [capture.sample_start - origin for capture in listed]
    if starts != sorted(starts):
        raise RecordingError("its captures are not in order of core:sample_start")
    if starts[-1] > total:
        raise RecordingError(f"a capture starts at sample {starts[-1]:,} of {total:,}: the data is cut short")
    captures, headers = [Capture(0, starts[0], 0, None)], 0  # samples before the first capture have no frequency
    for capture, start, end in zip(listed, starts, [*starts[1:], total], strict=True):
        headers += capture.header_bytes
        captures.append(Capture(start, end - start, headers + start * datatype.sample_bytes, capture.frequency))
    return tuple(capture for capture in captures if capture.length)
