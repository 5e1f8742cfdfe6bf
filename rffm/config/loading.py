"""From presets, files and overrides to one validated Config."""

import difflib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rffm.config.parsing import MAX_DEPTH, parse
from rffm.config.schema import Config, Section, SourceConfig
from rffm.errors import ConfigError

MAX_BYTES, MAX_WRITTEN_BYTES = 1 << 16, 1 << 26
PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.yaml"))}

T = TypeVar("T")
S = TypeVar("S", bound=Section)


def load_config(source: str | Path = "mini", overrides: Iterable[str] = ()) -> Config:
    """Read a preset by name or a YAML file, then apply overrides such as `model.layers=2`."""
    return validate(overridden(_read(source, Path(), ()), overrides))


def load_written(path: Path, overrides: Iterable[str] = ()) -> Config:
    """The same for the file that a run wrote. That can be far larger, with every path that a shell's pattern gave."""
    return validate(overridden(_read(path, Path(), (), MAX_WRITTEN_BYTES), overrides))


def overridden(settings: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    seen = set()
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals and text) or key.count(".") >= MAX_DEPTH:
            raise ConfigError(f"an override has the form KEY=VALUE, such as model.layers=2, not {override!r}")
        if key in seen:
            raise ConfigError(f"{key} is set twice in the overrides")
        seen.add(key)
        value = parse(text, key)
        for part in reversed(key.split(".")):
            value = {part: value}
        _anchor_paths(value, Path.cwd())
        settings = merged(settings, value)
    return settings


def validate(settings: Mapping[str, Any]) -> Config:
    return validate_as(Config, settings)


def validate_as(schema: type[S], settings: Mapping[str, Any]) -> S:
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, problem = _explain(schema, detail)
            problems.setdefault(key, []).append(problem)  # a value that may have two types fails twice
        lines = (f"{key}: {'; or '.join(texts)}" if key else texts[0] for key, texts in problems.items())
        raise ConfigError("\n".join(lines)) from None


def registered(registry: Mapping[str, T], name: str, key: str) -> T:
    """The registry's entry for the setting `key`."""
    if name not in registry:
        raise ConfigError(f"{key}: {name!r} is not registered; choose from {', '.join(registry)}")
    return registry[name]


def anchored(path: str, folder: Path) -> str:
    """A path or a glob, taken from `folder`, whose own name is never read as a pattern."""
    base = glob.escape(str(folder)) if glob.has_magic(path) and not os.path.lexists(folder / path) else folder
    return str(Path(base, os.path.expanduser(path)))  # noqa: PTH111


def _read(source: str | Path, folder: Path, children: tuple[Path, ...], most_bytes: int = MAX_BYTES) -> dict[str, Any]:
    path = PRESETS.get(source) if isinstance(source, str) else None
    path = path or folder / os.path.expanduser(source)  # noqa: PTH111  # Path's raises for an unknown user
    try:
        with path.open("rb") as file:
            text = file.read(most_bytes + 1)
    except OSError as error:
        key = f"{children[-1]}: extends: " if children else ""
        raise ConfigError(
            f"{key}{source} is neither a preset ({', '.join(PRESETS)}) nor a readable file: {error.strerror}"
        ) from error
    if len(text) > most_bytes:
        raise ConfigError(f"{path}: a configuration may have {most_bytes:,} bytes at most")
    if not isinstance(settings := parse(text, str(path)), dict):
        raise ConfigError(f"{path}: expected lines of the form `key: value`, such as `extends: mini`")
    # A section whose keys are all commented out is empty, not null.
    settings = {key: {} if value is None and _section(Config, key) else value for key, value in settings.items()}
    _anchor_paths(settings, path.absolute().parent)
    if "extends" not in settings:
        return settings
    parent = settings.pop("extends")
    if not isinstance(parent, str):
        raise ConfigError(f"{path}: extends: must be one preset or file")
    if path.resolve() in children or len(children) >= MAX_DEPTH:
        raise ConfigError(f"{path}: extends: the files form a circle, or a chain of more than {MAX_DEPTH}")
    return merged(_read(parent, path.parent, (*children, path.resolve())), settings)


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    """A path is relative to the file that names it."""

    def anchor(entry: Any) -> Any:
        if isinstance(entry, dict) and "path" in entry:
            return entry | {"path": anchor(entry["path"])}
        return anchored(entry, folder) if entry and isinstance(entry, str) else entry

    for key in "paths", "sources":
        if isinstance(data := settings.get("data"), dict) and isinstance(data.get(key), list):
            data[key] = list(map(anchor, data[key]))


def merged(base: Any, change: Any) -> Any:
    """Return `base` with the values of `change`, section by section."""
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: merged(base.get(key), value) for key, value in change.items()}
    return change


def _section(parent: type[Section], key: Any) -> type[Section] | None:
    field = parent.model_fields.get(key)
    return type(field.default) if field and isinstance(field.default, Section) else None


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Every dotted key. Those of a source stand under `data.sources`."""
    for name, field in model.model_fields.items():
        yield prefix + name
        inner = SourceConfig if name == "sources" else type(field.default)
        yield from _keys(inner, f"{prefix}{name}.") if issubclass(inner, BaseModel) else ()


def _explain(schema: type[Section], detail: Any) -> tuple[str, str]:
    """One of pydantic's errors as a dotted key and a problem."""
    problem, known = detail["msg"].removeprefix("Value error, ").removeprefix("Input "), list(_keys(schema))
    parts = list(detail["loc"])

    def dotted() -> str:
        return ".".join(part for part in parts if isinstance(part, str))

    while detail["type"] != "extra_forbidden" and parts and dotted() not in known:  # pydantic adds the type it tried
        parts.pop()
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")
    if detail["type"] == "value_error":
        return ("" if len(parts) == 1 and _section(schema, key) else key), problem
    if detail["type"] == "extra_forbidden":
        if "." in parts[-1] and dotted() in known:
            return key, "in a file, write each part of a dotted key on its own indented line"
        guesses = [name for name in known if name.endswith(f".{parts[-1]}")] or difflib.get_close_matches(
            dotted(), known
        )
        return key, f"unknown key; did you mean {guesses[0]}?" if guesses else "unknown key"
    if detail["type"] == "string_pattern_mismatch":
        forms = {"device": "auto, cpu, cuda or cuda:N", "datatype": "a complex SigMF datatype, such as ci16_le"}
        problem = f"should be {forms.get(str(parts[-1]), 'a path')}"
    problem = {"model_type": "is a section, and should hold keys", "tuple_type": "should be a list"}.get(
        detail["type"], problem
    )
    return key, problem if detail["type"] == "missing" else f"{problem} (got {detail['input']!r:.60})"
