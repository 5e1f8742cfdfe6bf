"""From presets, files and overrides to one validated Config."""

import difflib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from rffm.config.schema import ClassifierConfig, Config, Section, SourceConfig
from rffm.errors import ConfigError, listed

MAX_BYTES, MAX_WRITTEN_BYTES = 1 << 16, 1 << 26
MAX_DEPTH = 16  # of nested settings, and of files that extend each other
PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.yaml"))}

T = TypeVar("T")
S = TypeVar("S", bound=Section)


def load_config(source: str | Path = "mini", overrides: Iterable[str] = ()) -> Config:
    """Read a preset by name or a YAML file, then apply overrides such as `model.layers=2`."""
    return validate(overridden(_read(source, Path(), ()), overrides))


def load_written(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Read the file that a run wrote. That can be far larger, with every path that a shell's pattern gave."""
    return validate(overridden(_read(path, Path(), (), MAX_WRITTEN_BYTES), overrides))


def classifier_config(overrides: Iterable[str] = ()) -> ClassifierConfig:
    """Return the default settings of a classifier's training, with overrides such as `train.steps=100`."""
    return validate_as(ClassifierConfig, overridden(ClassifierConfig().model_dump(), overrides))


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
    """Return the registry's entry for the setting `key`."""
    if name not in registry:
        raise ConfigError(f"{key}: {name!r} is not registered; choose from {', '.join(registry)}")
    return registry[name]


def anchored(path: str, folder: Path) -> str:
    """Return a path or a glob, taken from `folder`, whose own name is never read as a pattern."""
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
        problem = f"{source} is neither a preset ({listed(PRESETS)}) nor a readable file: {error.strerror}"
        raise ConfigError(key + problem) from error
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
    """Make the paths among the settings relative to the folder of the file that names them."""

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
    """Yield every dotted key. Those of a source stand under `data.sources`."""
    for name, field in model.model_fields.items():
        yield prefix + name
        inner = SourceConfig if name == "sources" else type(field.default)
        yield from _keys(inner, f"{prefix}{name}.") if issubclass(inner, BaseModel) else ()


def _explain(schema: type[Section], detail: Any) -> tuple[str, str]:
    """Return one of pydantic's errors as a dotted key and a problem."""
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
        misplaced = [name for name in known if name.endswith(f".{parts[-1]}")]
        guesses = misplaced or difflib.get_close_matches(dotted(), known)
        return key, f"unknown key; did you mean {guesses[0]}?" if guesses else "unknown key"
    if detail["type"] == "string_pattern_mismatch":
        forms = {"device": "auto, cpu, cuda or cuda:N", "datatype": "a complex SigMF datatype, such as ci16_le"}
        problem = f"should be {forms.get(str(parts[-1]), 'a path')}"
    clearer = {"model_type": "is a section, and should hold keys", "tuple_type": "should be a list"}
    problem = clearer.get(detail["type"], problem)
    return key, problem if detail["type"] == "missing" else f"{problem} (got {detail['input']!r:.60})"


class _Loader(yaml.SafeLoader):
    """YAML as people mean it. PyYAML reads `3e-4` as text and `010` as eight, and lets a repeated key win."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]
    depth = 0

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if re.search(r"^\xa0|:\xa0", token.value):  # pasted from a web page; YAML would take it for a letter
            raise _problem("it has a non-breaking space; type a plain one in its place", token.start_mark)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if self.depth >= MAX_DEPTH:
            raise _problem(f"settings nest more than {MAX_DEPTH} deep", event.start_mark)
        if tag := getattr(event, "tag", None):
            raise _problem(f"a value may have no tag, such as {tag}", event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            raise _problem("an alias may stand only for a single value; use `extends` to share more", event.start_mark)
        return node


def _problem(text: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def _check_keys(node: yaml.Node | None, prefix: str = "") -> None:
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _check_keys(item, f"{prefix.removesuffix('.')}[{index}].")
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            name = f"{prefix}{key.value}"
            if name in seen:
                raise _problem(f"{name} is set twice", key.start_mark)
            if prefix and value.tag.endswith(":null") and not value.value:  # null can switch something off
                raise _problem(f"{name} has no value", key.start_mark)
            seen.add(name)
            _check_keys(value, f"{name}.")


def parse(text: bytes | str, source: str) -> Any:
    """Read one document, with YAML 1.2's rules for plain values. `source` names it in messages."""
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        _check_keys(node)
        return node and loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: {', '.join(filter(None, [error.context, error.problem]))}") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{source}: not UTF-8 text, at position {error.position}; save it as UTF-8") from error
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from error
