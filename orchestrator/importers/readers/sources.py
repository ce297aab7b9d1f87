"""Reads another tool's YAML file against a schema, and reports each key that the schema lacks."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import ConfigDict

from orchestrator.importers.description import Report
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, nearest
from orchestrator.spec.schema.validation import Schema, validate
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.reader import read_file

KeyPath = tuple[str | int, ...]


class SourceSchema(Schema):
    """The base class for a map in another tool's file. Validate such a map with `parse_source`."""

    # These keys are known to leave the launch as it is, so they are not reported as unknown.
    ignored_keys: ClassVar[tuple[str, ...]] = ()

    model_config = ConfigDict(extra="allow")


S = TypeVar("S", bound=SourceSchema)


def read_source(path: Path) -> YamlNode:
    """Read another tool's YAML file, in which orch's own tags, such as `!env`, are refused."""
    return read_file(path, str(path), is_foreign=True)


def parse_source(
    schema: type[S],
    node: YamlNode,
    report: Report,
    *,
    refuse_unknown: bool = False,
    open_maps: Collection[KeyPath] = (),
) -> S:
    """Validate YAML against a schema, and add a warning to the report for each unknown key.

    With `refuse_unknown`, unknown keys raise an error instead. The maps at the paths in
    `open_maps` may hold any key.
    """
    parsed = validate(schema, node)
    errors = []
    for path, similar in _unknown_keys(parsed, ()):
        if path[:-1] in open_maps:
            continue
        remedy = f'Did you mean "{similar}"?' if similar else "orch does not know this key."
        origin = line_of(node, *path)
        if refuse_unknown:
            message = f"cannot be expressed in a topology: {path[-1]}, which may change the launch"
            remedy += (
                " Import a copy of the file without the key, and then add its effect to the "
                "topology by hand."
            )
            errors.append(Diagnostic("error", "unknown-key", message, remedy, origin))
        else:
            report.left_out(str(path[-1]), remedy, origin)
    if errors:
        raise InputError(*errors)
    return parsed


def _unknown_keys(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, str | None]]:
    """Yield the path of each unknown key below `value`, with a similar known key if one exists."""
    if isinstance(value, SourceSchema):
        fields = type(value).model_fields
        known = {field.alias or name: getattr(value, name) for name, field in fields.items()}
        for key in value.model_extra or ():
            if key not in value.ignored_keys:
                yield (*path, key), nearest(key, known, cutoff=0.85)
        yield from _unknown_keys(known, path)
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _unknown_keys(child, (*path, key))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _unknown_keys(child, (*path, index))


def line_of(node: YamlNode, *path: str | int) -> Origin:
    """Return the file and line of the value at `path`, or of its nearest parent if it is absent.

    The key's path is left out, so that a value which a YAML anchor repeats is reported only once.
    """
    origin = node.origin(*path)
    return Origin(origin.file, origin.line)


def slug(text: str) -> str:
    """Turn text into a name that is safe for both a file and a topology."""
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-.")[:80] or "unnamed"
