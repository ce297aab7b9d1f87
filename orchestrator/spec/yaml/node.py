"""A tree of values in which each one remembers where it was written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.secrets.environment import FromEnv


class Bare(str):
    """An unquoted scalar, still as it was spelt.

    The schema decides its type, so `off`, `010` and `8:00:00` stay text where text is wanted.
    """

    __slots__ = ()


@dataclass(frozen=True)
class Formula:
    """An expression, to be evaluated by the compiler."""

    text: str
    from_env: FromEnv | None = None  # the same text, if `!env_expr` gave it


@dataclass(frozen=True)
class YamlNode:
    value: str | Formula | list[YamlNode] | dict[str, YamlNode] | None
    file: str
    line: int | None = None

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def literal(self) -> Any:
        """Gives its plain data as it was typed: expressions as text, and `!env` as its template."""
        if isinstance(self.value, dict):
            return {key: child.literal() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.literal() or "" for child in self.value]
        return self.text.template if isinstance(self.text, FromEnv) else self.text

    @property
    def text(self) -> str | None:
        """The text of a scalar or an expression."""
        if isinstance(self.value, Formula):
            return self.value.from_env or self.value.text
        return self.value if isinstance(self.value, str) else None

    def texts(self, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], str]]:
        """Gives the text of each scalar and expression below it, with the path that leads there."""
        if isinstance(self.value, dict):
            for key, child in self.value.items():
                yield from child.texts(*path, key)
        elif isinstance(self.value, list):
            for index, child in enumerate(self.value):
                yield from child.texts(*path, index)
        elif self.text is not None:
            yield path, self.text

    def child(self, *path: str) -> YamlNode | None:
        return self._along(path)[-1] if self.has(*path) else None

    def has(self, *path: str | int) -> bool:
        return len(self._along(path)) > len(path)

    def origin(self, *path: str | int) -> Origin:
        """Where the value at `path` was written or, if it is absent, its nearest parent."""
        node = self._along(path)[-1]
        return Origin(node.file, node.line, ".".join(map(str, path)))

    def without(self, first: str | int, *rest: str | int) -> YamlNode:
        value = self.value
        if isinstance(value, list) and isinstance(first, int) and rest:
            value = [*value[:first], value[first].without(*rest), *value[first + 1 :]]
        elif isinstance(value, dict) and first in value:
            value = {
                k: v.without(*rest) if k == first else v
                for k, v in value.items()
                if rest or k != first
            }
        return YamlNode(value, self.file, self.line)

    def _along(self, path: tuple[str | int, ...]) -> list[YamlNode]:
        trail = [self]
        for step in path:
            value = trail[-1].value
            if isinstance(value, list) and isinstance(step, int) and step < len(value):
                trail.append(value[step])
            elif isinstance(value, dict) and step in value:
                trail.append(value[str(step)])
            else:
                break
        return trail

    def overlay(self, later: YamlNode) -> YamlNode:
        """Maps merge key by key; anything else is replaced."""
        if not (isinstance(self.value, dict) and isinstance(later.value, dict)):
            return later
        merged = dict(self.value)
        for key, child in later.value.items():
            merged[key] = merged[key].overlay(child) if key in merged else child
        return YamlNode(merged, later.file, later.line)


def nest_under(path: Sequence[str], node: YamlNode) -> YamlNode:
    for key in reversed(path):
        node = YamlNode({key: node}, node.file, node.line)
    return node
