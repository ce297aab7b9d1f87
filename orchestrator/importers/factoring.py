"""Writes topologies so that what their roles, or their variants, share is said once."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from orchestrator.spec.schema.values import ROLES
from orchestrator.spec.yaml.writer import write_yaml

_Document = dict[str, Any]

_SETTINGS = ("env", "flags", "config")
# A blank line parts these, and keys that are not listed come last.
_SECTIONS = (
    ("name", "description", "engine", "engine_version", "model", "image", "setup", "labels"),
    ("mode",),
    ("frontend", "router", "services"),
    ("wrapper", *_SETTINGS),
    *((role,) for role in ROLES),
    ("sweep", "eval"),
    ("packing", "slurm", "startup_timeout"),
)


def topology_text(document: _Document, comment: str) -> str:
    return write_yaml(*_in_sections(_hoisted(document)), comment=comment)


def suite_text(name: str, variants: Mapping[str, _Document], comment: str) -> str:
    shared = _shared(list(variants.values())) | {"name": name}
    own = [
        _hoisted(_beyond(document, shared)) | {"name": key} for key, document in variants.items()
    ]
    listed = [{k: v for part in _in_sections(each) for k, v in part.items()} for each in own]
    return write_yaml(*_in_sections(_hoisted(shared)), {"variants": listed}, comment=comment)


def unused_name(name: str, taken: Collection[str]) -> str:
    """Names that differ only in case would share a folder of results."""
    names = (f"{name[:90]}-{number}" if number > 1 else name[:90] for number in itertools.count(1))
    lowered = {each.lower() for each in taken}
    return next(each for each in names if each.lower() not in lowered)


def _in_sections(document: _Document) -> list[_Document]:
    sections = [{key: document[key] for key in keys if key in document} for keys in _SECTIONS]
    rest = {k: v for k, v in document.items() if not any(k in keys for keys in _SECTIONS)}
    return [*sections, rest]


def _hoisted(document: _Document) -> _Document:
    """Moves what prefill and decode both have to the top."""
    if not ("prefill" in document and "decode" in document):
        return document
    groups = {role: dict(document[role]) for role in ("prefill", "decode")}
    prefill, decode = groups.values()
    top: _Document = {}
    for key in _SETTINGS:
        ours, theirs = prefill.get(key, {}), decode.get(key, {})
        top[key] = {k: v for k, v in ours.items() if k in theirs and _is_same(v, theirs[k])}
        for group in groups.values():
            if rest := {k: v for k, v in group.pop(key, {}).items() if k not in top[key]}:
                group[key] = rest
    if "wrapper" in prefill and prefill["wrapper"] == decode.get("wrapper"):
        top["wrapper"] = prefill.pop("wrapper")
        del decode["wrapper"]
    kept = {key: value for key, value in document.items() if key not in groups}
    return kept | {key: value for key, value in (top | groups).items() if value}


def _shared(documents: Sequence[_Document]) -> _Document:
    """Gives the commonest value of each key that all have, so that no variant must remove one."""
    shared = {}
    for key in (key for key in documents[0] if all(key in other for other in documents)):
        values = [document[key] for document in documents]
        if all(isinstance(value, dict) for value in values):
            if (inner := _shared(values)) or not any(values):
                shared[key] = inner
        elif not any(isinstance(value, dict) for value in values):
            text, count = Counter(map(repr, values)).most_common(1)[0]
            if 2 * count > len(values):
                shared[key] = next(value for value in values if repr(value) == text)
    return shared


def _beyond(document: _Document, shared: _Document) -> _Document:
    rest: _Document = {}
    for key, value in document.items():
        if isinstance(value, dict) and isinstance(shared.get(key), dict):
            rest |= {key: inner} if (inner := _beyond(value, shared[key])) else {}
        elif key not in shared or not _is_same(value, shared[key]):
            rest[key] = value
    return rest


def _is_same(one: object, other: object) -> bool:
    """Python takes true for 1, and a program does not."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    return repr(one) == repr(other)
