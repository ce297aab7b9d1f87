"""Writes YAML that the reader gives back unchanged, and that a person can read."""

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
_ONE_LINE = 72  # characters of a map or list that may stand in braces
_TYPED_BY_THE_READER = re.compile(r"true|false|-?[\d.]+e[+-]?\d+", re.IGNORECASE)
_TAG = "tag:yaml.org,2002:"


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)  # a list is indented below its key


def write_yaml(*sections: Mapping[str, Any], comment: str = "") -> str:
    """A blank line parts the sections. Their keys with an empty map or list are left out.

    Text in which secrets are marked is written with `!env`.
    """
    kept = ({k: v for k, v in section.items() if v not in ({}, [])} for section in sections)
    nodes = [
        yaml.MappingNode(f"{_TAG}map", _node(section).value, flow_style=False)
        for section in kept
        if section
    ]
    printable = "".join(c if c.isprintable() or c == "\n" else "?" for c in comment)
    head = "".join(f"# {line}\n" for line in printable.splitlines())
    return head + "\n".join(map(_text, nodes))


def _text(node: yaml.Node) -> str:
    """libyaml is several times faster, but it cannot indent a list."""
    with contextlib.suppress(UnicodeError):  # Nor can it escape half of a surrogate pair.
        text: str = yaml.serialize(node, Dumper=FAST_DUMPER, width=1000, allow_unicode=True)
        if not re.search(r"^ *-( |$)", text, re.MULTILINE):
            return text
    return yaml.serialize(node, Dumper=_Dumper, width=1000, allow_unicode=True)


def _node(value: Any) -> yaml.Node:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        is_short = len(str(value)) <= _ONE_LINE and not any(isinstance(x, dict) for x in items)
        if isinstance(value, list):
            is_flat = is_short or all(str(item).isdecimal() for item in value)
            return yaml.SequenceNode(f"{_TAG}seq", list(map(_node, value)), flow_style=is_flat)
        pairs = [(_node(key), _node(each)) for key, each in value.items()]
        return yaml.MappingNode(f"{_TAG}map", pairs, flow_style=is_short)
    if isinstance(value, Formula) and has_marks(value.text):
        return yaml.ScalarNode("!env_expr", as_template(value.text))
    if isinstance(value, Formula):
        return yaml.ScalarNode("!expr", value.text)
    if isinstance(value, str) and has_marks(value):
        return yaml.ScalarNode("!env", as_template(value), style="|" if "\n" in value else None)
    if isinstance(value, Bare):  # unquoted, as it was read, so that `true` keeps its meaning
        return yaml.ScalarNode(implied_tag(value), str(value))
    if isinstance(value, str):
        return SafeRepresenter(default_style=_quotes_for(value)).represent_data(str(value))
    return SafeRepresenter().represent_data(value)


def _quotes_for(text: str) -> str | None:
    """Both tRue and 1e5 are text to YAML, whereas the reader would see a switch and a number."""
    if not text.isascii():  # It may start with a typographic quote, or hold an unusual line break.
        return '"'
    return "'" if _TYPED_BY_THE_READER.fullmatch(text) else None


def implied_tag(text: str) -> str:
    return str(Resolver().resolve(yaml.ScalarNode, text, (True, False)))  # type: ignore[no-untyped-call]
