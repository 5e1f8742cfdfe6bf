"""From presets, files and overrides to one validated Config."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rffm.config.parsing import MAX_BYTES, MAX_DEPTH, parse
from rffm.config.schema import Config, Section
from rffm.errors import ConfigError

PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.yaml"))}

T = TypeVar("T")


def load_config(source: str | Path = "mini", overrides: Iterable[str] = ()) -> Config:
    """Read a preset by name or a YAML file, then apply overrides such as `model.layers=2`."""
    settings, seen = _read(source, Path(), ()), set()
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
        settings = _merge(settings, value)
    return validate(settings)


def validate(settings: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, problem = _explain(detail)
            problems.setdefault(key, []).append(problem)  # a value that may have two types fails twice
        lines = (f"{key}: {'; or '.join(texts)}" if key else texts[0] for key, texts in problems.items())
        raise ConfigError("\n".join(lines)) from None


def registered(registry: Mapping[str, T], name: str, key: str) -> T:
    """The registry's entry for the setting `key`."""
    if name not in registry:
        raise ConfigError(f"{key}: {name!r} is not registered; choose from {', '.join(registry)}")
    return registry[name]


def _read(source: str | Path, folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    path = PRESETS.get(source) if isinstance(source, str) else None
    path = path or folder / os.path.expanduser(source)  # noqa: PTH111  # Path's raises for an unknown user
    try:
        with path.open("rb") as file:
            settings = parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        key = f"{children[-1]}: extends: " if children else ""
        raise ConfigError(
            f"{key}{source} is neither a preset ({', '.join(PRESETS)}) nor a readable file: {error.strerror}"
        ) from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected lines of the form `key: value`, such as `extends: mini`")
    # A section whose keys are all commented out is empty, not null.
    settings = {key: {} if value is None and _section(Config, key) else value for key, value in settings.items()}
    if "extends" not in settings:
        return settings
    parent = settings.pop("extends")
    if not isinstance(parent, str):
        raise ConfigError(f"{path}: extends: must be one preset or file")
    if path.resolve() in children or len(children) >= MAX_DEPTH:
        raise ConfigError(f"{path}: extends: the files form a circle, or a chain of more than {MAX_DEPTH}")
    return _merge(_read(parent, path.parent, (*children, path.resolve())), settings)


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    return change


def _section(parent: type[Section], key: Any) -> type[Section] | None:
    field = parent.model_fields.get(key)
    return type(field.default) if field and isinstance(field.default, Section) else None


def _explain(detail: Any) -> tuple[str, str]:
    """One of pydantic's errors as a dotted key and a problem."""
    location, problem = detail["loc"], detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    section = _section(Config, location[0]) if location else None
    key = ".".join(map(str, location[: 2 if section else 1]))
    if detail["type"] == "value_error":
        return ("" if section and len(location) == 1 else key), problem
    if detail["type"] == "extra_forbidden":
        known = [
            f"{name}.{inner}" if inner else name
            for name in Config.model_fields
            for inner in ["", *(_section(Config, name) or Section).model_fields]
        ]
        guesses = [name for name in known if name.endswith(f".{location[-1]}")] or difflib.get_close_matches(key, known)
        if key in known:
            return key, "in a file, write each part of a dotted key on its own indented line"
        return key, f"unknown key; did you mean {guesses[0]}?" if guesses else "unknown key"
    problem = {
        "model_type": "is a section, and should hold keys",
        "string_pattern_mismatch": "should be auto, cpu, cuda or cuda:N",
    }.get(detail["type"], problem)
    return key, f"{problem} (got {detail['input']!r:.60})"
