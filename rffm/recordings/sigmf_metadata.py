"""The JSON of SigMF. Only the fields that we use are checked: real writers stray from the schema elsewhere."""

import json
import unicodedata
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rffm.config.schema import Number, Positive, Whole
from rffm.errors import RecordingError
from rffm.recordings import limits, screening
from rffm.recordings.storage import Extent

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
