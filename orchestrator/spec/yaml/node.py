"""The parsed form of a YAML file: a tree whose values remember their file and line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.secrets.environment import FromEnv


class Bare(str):
    """A YAML scalar that was written without quotes, and has not been given a type yet.

    The schema decides the type, so `off`, `010` and `8:00:00` stay text where text is wanted.
    """

    __slots__ = ()


@dataclass(frozen=True)
class Formula:
    """An expression from a topology, such as `!expr concurrency * 2`, which is evaluated later."""

    text: str
    from_env: FromEnv | None = None  # The same text with its variables, if the tag was `!env_expr`.


@dataclass(frozen=True)
class YamlNode:
    """A YAML scalar, list or map, with the file and line where it was written."""

    value: str | Formula | list[YamlNode] | dict[str, YamlNode] | None
    file: str
    line: int | None = None

    def plain(self) -> Any:
        """Return the tree as ordinary dicts, lists and scalars, without source positions."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def literal(self) -> Any:
        """Return the tree like `plain`, but with expressions as text and `!env` not filled in."""
        if isinstance(self.value, dict):
            return {key: child.literal() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.literal() or "" for child in self.value]
        return self.text.template if isinstance(self.text, FromEnv) else self.text

    @property
    def entries(self) -> dict[str, YamlNode]:
        """The keys and values of this node, which must be a map."""
        assert isinstance(self.value, dict)
        return self.value

    @property
    def text(self) -> str | None:
        """The text of a scalar or an expression, or None for a map, a list or null."""
        if isinstance(self.value, Formula):
            return self.value.from_env or self.value.text
        return self.value if isinstance(self.value, str) else None

    def texts(self, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], str]]:
        """Yield the key path and the text of each scalar and expression in the tree."""
        if isinstance(self.value, dict):
            for key, child in self.value.items():
                yield from child.texts(*path, key)
        elif isinstance(self.value, list):
            for index, child in enumerate(self.value):
                yield from child.texts(*path, index)
        elif self.text is not None:
            yield path, self.text

    def child(self, *path: str) -> YamlNode | None:
        """Return the node that these nested keys lead to, or None if there is none."""
        return self._along(path)[-1] if self.has(*path) else None

    def has(self, *path: str | int) -> bool:
        """Return whether these nested keys and list indexes lead to a node."""
        return len(self._along(path)) > len(path)

    def origin(self, *path: str | int) -> Origin:
        """Return where the value at `path` was written, or its nearest parent if it is absent."""
        node = self._along(path)[-1]
        return Origin(node.file, node.line, ".".join(map(str, path)))

    def only(self, *keys: str) -> YamlNode:
        """Return a copy of this map without any keys but these."""
        kept = {key: child for key, child in self.entries.items() if key in keys}
        return YamlNode(kept, self.file, self.line)

    def without(self, first: str | int, *rest: str | int) -> YamlNode:
        """Return a copy of the tree without the key that this path of keys and indexes ends in."""
        value = self.value
        if isinstance(value, list) and isinstance(first, int) and rest:
            value = [*value[:first], value[first].without(*rest), *value[first + 1 :]]
        elif isinstance(value, dict) and isinstance(first, str) and first in value:
            value = dict(value)
            if rest:
                value[first] = value[first].without(*rest)
            else:
                del value[first]
        return YamlNode(value, self.file, self.line)

    def _along(self, path: tuple[str | int, ...]) -> list[YamlNode]:
        """Return this node and each node along `path`, for as far as the path exists."""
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
        """Return this tree with `later` merged on top.

        Two maps merge key by key. In any other case, the value of `later` replaces this one.
        """
        if not (isinstance(self.value, dict) and isinstance(later.value, dict)):
            return later
        merged = dict(self.value)
        for key, child in later.value.items():
            merged[key] = merged[key].overlay(child) if key in merged else child
        return YamlNode(merged, later.file, later.line)


def nest_under(path: Sequence[str], node: YamlNode) -> YamlNode:
    """Wrap `node` in one map for each key, so that ["a", "b"] gives {a: {b: node}}."""
    for key in reversed(path):
        node = YamlNode({key: node}, node.file, node.line)
    return node
