"""A recipe's values as srtctl reads them, which is by PyYAML and the types of YAML 1.1."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from orchestrator.importers.source import as_written
from orchestrator.importers.values import Document, word_value
from orchestrator.spec.yaml.node import Bare
from orchestrator.spec.yaml.writer import implied_tag


def typed(value: Any) -> Any:
    """An unquoted `on` is true and `010` is 8. A date stays text."""
    if isinstance(value, dict):
        return {key: typed(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    if isinstance(value, Bare) and (tag := implied_tag(value)).endswith(("bool", "int", "float")):
        with contextlib.suppress(ValueError):
            return SafeConstructor().construct_object(yaml.ScalarNode(tag, value))
    return str(value) if isinstance(value, str) else value


def flag_value(written: Any) -> Any:
    """Returns None for a flag that is not passed."""
    value = typed(written)
    if isinstance(value, list):
        return [as_written(str(word)) for word in value] or True
    if isinstance(value, bool | dict | None):
        return value or None
    return word_value(str(value))


def flags_of_words(words: Sequence[str]) -> Document | None:
    """Returns None if a word belongs to no flag."""
    found: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = found[name] = [value] if equals else []
        elif found:
            values.append(word)
        else:
            return None
    return {
        name: as_written(values[0]) if len(values) == 1 else list(map(as_written, values)) or True
        for name, values in found.items()
    }


def variables(given: Mapping[str, str | None]) -> Document:
    return {name: as_written(text) for name, text in given.items() if text is not None}
