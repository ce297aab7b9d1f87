"""What the importers share: reading another tool's file, and gathering what to write and to say."""

import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict

from orchestrator.spec.diagnostics import Diagnostic, InputError, Level, Origin, nearest
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.validation import Schema, validate
from orchestrator.spec.yaml.node import Bare, YamlNode
from orchestrator.spec.yaml.reader import read_file

KeyPath = tuple[str | int, ...]


class Foreign(Schema):
    """Another tool's schema. Read it with `Imported.read`, which reports every unknown key."""

    describing: ClassVar[tuple[str, ...]] = ()  # These keys are known to set nothing.

    model_config = ConfigDict(extra="allow")


F = TypeVar("F", bound=Foreign)


@dataclass
class Imported:
    files: dict[str, str] = field(default_factory=dict)  # by path below the folder
    diagnostics: list[Diagnostic] = field(default_factory=list)
    # If the source says what nodes it is for, each topology is judged on those, by its path.
    assumed: dict[str, Cluster] = field(default_factory=dict)

    def read(
        self,
        schema: type[F],
        node: YamlNode,
        *,
        refuse_unknown: bool = False,
        open_maps: Collection[KeyPath] = (),
    ) -> F:
        """Validates the node. An unknown key outside `open_maps` is a warning, or else an error."""
        parsed, unknown = validate(schema, node), []
        for path, meant in _unknown_keys(parsed, ()):
            if path[:-1] in open_maps:
                continue
            remedy = f'Did you mean "{meant}"?' if meant else "orch does not know what it does."
            if refuse_unknown:
                message = f"cannot be expressed: {path[-1]}, which may change the launch"
                remedy += " Import a copy without it, and add what it means to the result."
                unknown.append(
                    Diagnostic("error", "unknown-key", message, remedy, line(node, *path))
                )
            else:
                self.left_out(str(path[-1]), remedy, line(node, *path))
        if unknown:
            raise InputError(*unknown)
        return parsed

    def mended(self, message: str, how: str, origin: Origin) -> None:
        self.diagnostics.append(Diagnostic("warning", "source-fault", message, how, origin))

    def left_out(
        self, what: str, why: str = "", origin: Origin | None = None, level: Level = "warning"
    ) -> None:
        message = f"not carried over: {what}"
        self.diagnostics.append(Diagnostic(level, "not-carried-over", message, why, origin))

    def not_needed(self, what: str, why: str, origin: Origin | None = None) -> None:
        """Notes something whose absence is known to leave the launch as it is."""
        self.left_out(what, why, origin, "note")


def inexpressible(what: str, remedy: str, origin: Origin) -> InputError:
    return InputError.of("not-expressible", f"cannot be expressed: {what}", remedy, origin)


def _unknown_keys(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, str | None]]:
    """Yields the path of each unknown key, and the known key that it resembles."""
    if isinstance(value, Foreign):
        fields = type(value).model_fields
        known = {about.alias or name: getattr(value, name) for name, about in fields.items()}
        for key in value.model_extra or ():
            if key not in value.describing:
                yield (*path, key), nearest(key, known, cutoff=0.85)
        value = known
    if isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unknown_keys(child, (*path, step))


def read_source(path: Path) -> YamlNode:
    return read_file(path, str(path), is_foreign=True)


def line(node: YamlNode, *path: str | int) -> Origin:
    """Names the line alone, so that what an anchor repeats is reported once."""
    found = node.origin(*path)
    return Origin(found.file, found.line)


def slug(text: str) -> str:
    """Makes a name that is safe for both a file and a topology."""
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-.")[:80] or "unnamed"


def shell_words(text: str, origin: Origin) -> list[str]:
    if space := re.search(r"[^\S \t\r\n]", text):
        message = f"has U+{ord(space[0]):04X}, which looks like a space and splits no words"
        raise InputError.of("bad-value", message, "Type a plain space there.", origin)
    try:
        return shlex.split(text)
    except ValueError as error:
        message = f"cannot be split: {error}"
        raise InputError.of("bad-value", message, "Check its quotes.", origin) from None


def as_written(word: str) -> Any:
    """A word of a command line. Numbers go unquoted, and `true` stays a word."""
    return Bare(word) if re.fullmatch(r"-?\d+(\.\d+)?", word) else str(word)
