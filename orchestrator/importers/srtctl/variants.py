"""Reads a recipe's file, and expands its overrides, zips and sweep into whole recipes."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.importers.source import Imported, line
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.suite import MAX_ENTRIES
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.reader import read_file

_OVERRIDE = re.compile(r"(zip_)?override_(.+)", re.DOTALL)


class Variant(NamedTuple):
    name: str  # empty for a recipe that has no variants
    selector: str  # what follows the colon in `srtctl apply -f FILE:SELECTOR`
    node: YamlNode


def read_recipe(path: Path, made: Imported) -> YamlNode:
    def repeated(key: str, first: YamlNode, last: YamlNode) -> None:
        if first.plain() != last.plain():
            message = f"{key} is given twice, so its value on line {first.line} is lost"
            made.mended(message, "The last one is used, as in srtctl.", line(last))

    return read_file(path, str(path), is_foreign=True, on_duplicate=repeated)


def variants_of(root: YamlNode, made: Imported) -> list[Variant]:
    """As in srtctl, `base` is no variant beside its overrides."""
    found = _overrides(root, made) if root.has("base") else iter([Variant("", "", root)])
    swept = (each for variant in found for each in _swept(variant))
    if len(variants := list(itertools.islice(swept, MAX_ENTRIES + 1))) > MAX_ENTRIES:
        raise _too_many(root)
    return variants or list(_swept(base_of(root)))


def base_of(root: YamlNode) -> Variant:
    """A file with overrides states its schema beside `base`."""
    schema = {key: node for key, node in _map(root).items() if key == "schema"}
    base = _map(root)["base"]
    return Variant("", "base", replace(base, value=schema | _map(base)))


def _overrides(root: YamlNode, made: Imported) -> Iterator[Variant]:
    base = base_of(root).node
    for key, node in _map(root).items():
        if not (found := _OVERRIDE.fullmatch(key)):
            if key not in ("base", "schema"):
                why = "Beside base, srtctl reads only override_NAME and zip_override_NAME."
                made.left_out(key, why, line(node))
        elif found[1]:
            for index in range(_zip_length(node)):
                item = _item(node, index)
                item = item if base.has("roles") else _without_nulls(item, base, made)
                yield Variant(f"{found[2]}_{index}", f"{key}[{index}]", _merged(base, item))
        else:
            yield Variant(found[2], key, _merged(base, node))


def _map(node: YamlNode) -> dict[str, YamlNode]:
    if isinstance(node.value, dict | None):
        return node.value or {}
    raise InputError.of("not-a-map", "is not a map", "Indent a recipe's keys below it.", line(node))


def _merged(base: YamlNode, override: YamlNode) -> YamlNode:
    merged = dict(_map(base))
    for key, node in _map(override).items():
        if node.value is None:
            merged.pop(key, None)
        elif key in merged and isinstance(node.value, dict) and isinstance(merged[key].value, dict):
            merged[key] = _merged(merged[key], node)
        else:
            merged[key] = node
    return replace(base, value=merged)


def _without_nulls(item: YamlNode, base: YamlNode, made: Imported) -> YamlNode:
    """srtctl 1.x merges a zip onto the base twice, which brings back what a null has deleted."""
    if not (isinstance(item.value, dict) and isinstance(base.value, dict)):
        return item
    kept = {}
    for key, node in item.value.items():
        if key not in base.value:
            kept[key] = node
        elif node.value is not None:
            kept[key] = _without_nulls(node, base.value[key], made)
        elif base.value[key].value is not None:
            message = f"a null in a zip deletes nothing, so {key} keeps the value of base"
            made.mended(message, "It is kept, as in srtctl.", line(node))
    return replace(item, value=kept)


def _lengths(node: YamlNode) -> Iterator[int]:
    if isinstance(node.value, list):
        yield len(node.value)
    elif isinstance(node.value, dict):
        yield from itertools.chain.from_iterable(map(_lengths, node.value.values()))


def _zip_length(node: YamlNode) -> int:
    lengths = sorted(set(_lengths(node)))
    if not lengths or lengths[0] == 0 or len({*lengths} - {1}) > 1:
        found = f"lists of {' and '.join(map(str, lengths))} items" if lengths else "no list"
        remedy = "Give every list the same length, or one item."
        raise InputError.of("bad-value", f"this zip has {found}", remedy, line(node))
    return lengths[-1]


def _item(node: YamlNode, index: int) -> YamlNode:
    if isinstance(node.value, list):
        return node.value[min(index, len(node.value) - 1)]
    if isinstance(node.value, dict):
        return replace(node, value={key: _item(child, index) for key, child in node.value.items()})
    return node


def _swept(variant: Variant) -> Iterator[Variant]:
    if not (sweep := _map(variant.node).get("sweep")) or not sweep.value:
        yield variant._replace(node=variant.node.without("sweep"))
        return
    axes: dict[str, list[YamlNode]] = {}
    for name, axis in _map(sweep).items():
        if not (isinstance(axis.value, list) and axis.value):
            message = f"the sweep's {name} is no list of values"
            raise InputError.of("bad-value", message, f"Write {name}: [1, 2].", line(axis))
        axes[name] = axis.value
    if math.prod(map(len, axes.values())) > MAX_ENTRIES:
        raise _too_many(sweep)
    for chosen in itertools.product(*axes.values()):
        values = dict(zip(axes, chosen, strict=True))
        parts = [variant.name, *(f"{name}={_text(node)}" for name, node in values.items())]
        node = _filled(variant.node.without("sweep"), values)
        yield Variant("-".join(filter(None, parts)), variant.selector, node)


def _filled(node: YamlNode, values: Mapping[str, YamlNode]) -> YamlNode:
    value = node.value
    if isinstance(value, dict):
        return replace(node, value={key: _filled(child, values) for key, child in value.items()})
    if isinstance(value, list):
        return replace(node, value=[_filled(child, values) for child in value])
    if not isinstance(value, str) or "{" not in value:
        return node
    if value[1:-1] in values and value[0] + value[-1] == "{}":
        return values[value[1:-1]]
    filled = re.sub(r"\{(\w+)\}", lambda m: _text(values[m[1]]) if m[1] in values else m[0], value)
    return replace(node, value=filled)


def _text(node: YamlNode) -> str:
    if isinstance(node.value, list):
        return ",".join(map(_text, node.value))
    return str(node.plain())


def _too_many(node: YamlNode) -> InputError:
    message = f"has more variants than the limit of {MAX_ENTRIES}"
    return InputError.of("input-too-large", message, "Split it.", line(node))
