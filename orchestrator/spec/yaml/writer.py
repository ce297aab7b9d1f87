"""Writes YAML that is easy for a person to read, and that `reader` reads back unchanged."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import yaml
from yaml.representer import SafeRepresenter
from yaml.resolver import Resolver

from orchestrator.spec.secrets.marks import as_template, has_marks
from orchestrator.spec.yaml.node import Bare, Formula

FAST_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_MAX_INLINE_CHARACTERS = 72  # A map or list up to this length is written on one line.
_BOOLEAN_OR_EXPONENT = re.compile(r"true|false|-?[\d.]+e[+-]?\d+", re.IGNORECASE)
_MAP_TAG = "tag:yaml.org,2002:map"
_LIST_TAG = "tag:yaml.org,2002:seq"


class _IndentingDumper(yaml.SafeDumper):
    """A YAML dumper that indents the items of a list below their key."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def write_yaml(*sections: Mapping[str, Any], comment: str = "") -> str:
    """Return the sections as the text of one YAML map, with a blank line between sections.

    `comment` goes at the top. A section's keys that hold an empty map or list are left out. Text
    with placeholders for secrets is written with the `!env` tag.
    """
    blocks = []
    for section in sections:
        filled = {key: value for key, value in section.items() if value not in ({}, [])}
        if filled:
            pairs = _represent(filled).value
            blocks.append(_serialize(yaml.MappingNode(_MAP_TAG, pairs, flow_style=False)))
    printable = "".join(char if char.isprintable() or char == "\n" else "?" for char in comment)
    header = "".join(f"# {line}\n" for line in printable.splitlines())
    return header + "\n".join(blocks)


def _serialize(node: yaml.Node) -> str:
    """Return a node as YAML text, using libyaml where it can and pure Python otherwise.

    libyaml is several times faster, but it cannot indent a list or escape a lone surrogate.
    """
    with contextlib.suppress(UnicodeError):
        text: str = yaml.serialize(node, Dumper=FAST_DUMPER, width=1000, allow_unicode=True)
        if not re.search(r"^ *-( |$)", text, re.MULTILINE):
            return text
    return yaml.serialize(node, Dumper=_IndentingDumper, width=1000, allow_unicode=True)


def _represent(value: Any) -> yaml.Node:
    """Convert a Python value to a PyYAML node, and choose its tag, quotes and layout."""
    if isinstance(value, dict | list):
        return _represent_collection(value)
    if isinstance(value, Formula) and has_marks(value.text):
        return yaml.ScalarNode("!env_expr", as_template(value.text))
    if isinstance(value, Formula):
        return yaml.ScalarNode("!expr", value.text)
    if isinstance(value, str) and has_marks(value):
        return yaml.ScalarNode("!env", as_template(value), style="|" if "\n" in value else None)
    if isinstance(value, Bare):  # An unquoted scalar stays unquoted, so `true` keeps its meaning.
        return yaml.ScalarNode(implied_tag(value), str(value))
    if isinstance(value, str):
        return SafeRepresenter(default_style=_quotes_for(value)).represent_data(str(value))
    return SafeRepresenter().represent_data(value)


def _represent_collection(value: dict[Any, Any] | list[Any]) -> yaml.Node:
    items = value.values() if isinstance(value, dict) else value
    has_maps = any(isinstance(item, dict) for item in items)
    is_inline = len(str(value)) <= _MAX_INLINE_CHARACTERS and not has_maps
    if isinstance(value, list):
        is_inline = is_inline or all(str(item).isdecimal() for item in value)
        return yaml.SequenceNode(_LIST_TAG, list(map(_represent, value)), flow_style=is_inline)
    pairs = [(_represent(key), _represent(item)) for key, item in value.items()]
    return yaml.MappingNode(_MAP_TAG, pairs, flow_style=is_inline)


def _quotes_for(text: str) -> str | None:
    """Return the quote character that `text` needs to be read back, or None to let PyYAML choose.

    PyYAML would leave tRue and 1e5 unquoted, but orch would read them as a boolean and a number.
    """
    if not text.isascii():  # The text may start with a typographic quote, or hold a line break.
        return '"'
    return "'" if _BOOLEAN_OR_EXPONENT.fullmatch(text) else None


def implied_tag(text: str) -> str:
    """Return the type that YAML 1.1 gives to an unquoted scalar, such as tag:yaml.org,2002:int."""
    return str(Resolver().resolve(yaml.ScalarNode, text, (True, False)))  # type: ignore[no-untyped-call]
