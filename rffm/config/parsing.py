"""YAML as people mean it. PyYAML alone reads `3e-4` as text and `010` as eight, and lets a repeated key win."""

import re
from typing import Any, ClassVar

import yaml

from rffm.errors import ConfigError

MAX_DEPTH = 16


class _Loader(yaml.SafeLoader):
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
