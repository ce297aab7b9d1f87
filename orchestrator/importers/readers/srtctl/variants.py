"""Reads a recipe's file, and expands its overrides, zips and sweep into whole recipes.

A file is either one recipe, or a `base` with overrides. `override_X` is merged onto the base.
`zip_override_X` has lists of equal length, and makes one override from the items at each index.
A recipe's `sweep` names lists of values, and makes a recipe for each of their combinations.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.importers.description import Report
from orchestrator.importers.readers.sources import line_of
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.suite import MAX_ENTRIES
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.reader import read_file

_OVERRIDE_KEY = re.compile(r"(?P<zip>zip_)?override_(?P<name>.+)", re.DOTALL)


class Variant(NamedTuple):
    """One complete recipe that an srtctl file expands to, with its override and sweep applied."""

    name: str  # The name is empty if the file has no overrides and no sweep.
    selector: str  # This is what follows the colon in `srtctl apply -f FILE:SELECTOR`.
    node: YamlNode


def read_recipe_file(path: Path, report: Report) -> YamlNode:
    """Read a recipe's file. Of a key that is given twice, the last value wins, with a warning."""

    def warn_of_duplicate(key: str, first: YamlNode, last: YamlNode) -> None:
        if first.plain() != last.plain():
            message = f"{key} is given twice, so its value on line {first.line} is lost"
            report.source_fault(message, "The last one is used, as in srtctl.", line_of(last))

    return read_file(path, str(path), is_foreign=True, on_duplicate=warn_of_duplicate)


def expand_variants(root: YamlNode, report: Report) -> list[Variant]:
    """Expand an srtctl file into one recipe for each override and combination of sweep values.

    As in srtctl, the file's `base` is not itself included if the file has overrides.
    """
    overrides = _overrides(root, report) if root.has("base") else iter([Variant("", "", root)])
    swept = itertools.chain.from_iterable(map(_expand_sweep, overrides))
    variants = list(itertools.islice(swept, MAX_ENTRIES + 1))
    if len(variants) > MAX_ENTRIES:
        raise _too_many_variants(root)
    return variants or list(_expand_sweep(base_variant(root)))


def base_variant(root: YamlNode) -> Variant:
    """Return the `base` recipe of an srtctl file with overrides, plus the file's `schema` key."""
    schema = {key: node for key, node in _children(root).items() if key == "schema"}
    base = _children(root)["base"]
    return Variant("", "base", replace(base, value=schema | _children(base)))


def _children(node: YamlNode) -> dict[str, YamlNode]:
    if isinstance(node.value, dict | None):
        return node.value or {}
    remedy = "Indent a recipe's keys below it."
    raise InputError.of("not-a-map", "is not a map", remedy, line_of(node))


def _overrides(root: YamlNode, report: Report) -> Iterator[Variant]:
    base = base_variant(root).node
    for key, node in _children(root).items():
        if key in ("base", "schema"):
            continue
        match = _OVERRIDE_KEY.fullmatch(key)
        if not match:
            why = "Beside base, srtctl reads only override_NAME and zip_override_NAME."
            report.left_out(key, why, line_of(node))
        elif match["zip"]:
            for index in range(_zip_length(node)):
                override = _zip_item(node, index)
                if not base.has("roles"):
                    override = _without_nulls(override, base, report)
                yield Variant(f"{match['name']}_{index}", f"{key}[{index}]", _merge(base, override))
        else:
            yield Variant(match["name"], key, _merge(base, node))


def _merge(base: YamlNode, override: YamlNode) -> YamlNode:
    """Merge two maps key by key. A null in the override deletes the base's key."""
    merged = dict(_children(base))
    for key, node in _children(override).items():
        if node.value is None:
            merged.pop(key, None)
        elif key in merged and isinstance(node.value, dict) and isinstance(merged[key].value, dict):
            merged[key] = _merge(merged[key], node)
        else:
            merged[key] = node
    return replace(base, value=merged)


def _without_nulls(override: YamlNode, base: YamlNode, report: Report) -> YamlNode:
    """Remove the nulls that would delete a key of `base` from an srtctl zip override, and warn.

    A zip override makes one variant for each index of its lists. srtctl 1.x merges it onto the base
    twice, which brings back what a null has deleted.
    """
    if not (isinstance(override.value, dict) and isinstance(base.value, dict)):
        return override
    kept = {}
    for key, node in override.value.items():
        if key not in base.value:
            kept[key] = node
        elif node.value is not None:
            kept[key] = _without_nulls(node, base.value[key], report)
        elif base.value[key].value is not None:
            message = f"a null in a zip deletes nothing, so {key} keeps the value of base"
            report.source_fault(
                message, "The topology keeps that value too, as srtctl does.", line_of(node)
            )
    return replace(override, value=kept)


def _zip_length(zipped: YamlNode) -> int:
    """Return how many variants an srtctl zip override makes: one for each index of its lists.

    Raise InputError unless each list has that many items, or just one.
    """
    lengths = sorted(set(_list_lengths(zipped)))
    if lengths and lengths[0] > 0 and len(set(lengths) - {1}) <= 1:
        return lengths[-1]
    lists = f"lists of {' and '.join(map(str, lengths))} items" if lengths else "no list"
    remedy = "Give every list the same length, or one item."
    raise InputError.of("bad-value", f"this zip has {lists}", remedy, line_of(zipped))


def _list_lengths(node: YamlNode) -> Iterator[int]:
    if isinstance(node.value, list):
        yield len(node.value)
    elif isinstance(node.value, dict):
        for child in node.value.values():
            yield from _list_lengths(child)


def _zip_item(node: YamlNode, index: int) -> YamlNode:
    """Replace each list in an srtctl zip override by its item at `index`, or by its only item."""
    if isinstance(node.value, list):
        return node.value[min(index, len(node.value) - 1)]
    if isinstance(node.value, dict):
        children = {key: _zip_item(child, index) for key, child in node.value.items()}
        return replace(node, value=children)
    return node


def _expand_sweep(variant: Variant) -> Iterator[Variant]:
    """Yield an srtctl recipe once for each combination of the values in its `sweep`, if any."""
    sweep = _children(variant.node).get("sweep")
    template = variant.node.without("sweep")
    if not sweep or not sweep.value:
        yield variant._replace(node=template)
        return
    axes: dict[str, list[YamlNode]] = {}
    for name, axis in _children(sweep).items():
        if not (isinstance(axis.value, list) and axis.value):
            message = f"the sweep's {name} is not a list of values"
            raise InputError.of("bad-value", message, f"Write {name}: [1, 2].", line_of(axis))
        axes[name] = axis.value
    if math.prod(map(len, axes.values())) > MAX_ENTRIES:
        raise _too_many_variants(sweep)
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        parts = [variant.name, *(f"{name}={_as_text(node)}" for name, node in values.items())]
        name = "-".join(part for part in parts if part)
        yield Variant(name, variant.selector, _fill_placeholders(template, values))


def _fill_placeholders(node: YamlNode, values: Mapping[str, YamlNode]) -> YamlNode:
    """Replace each `{name}` below the node. One that is a whole value keeps its value's type."""
    value = node.value
    if isinstance(value, dict):
        children = {key: _fill_placeholders(child, values) for key, child in value.items()}
        return replace(node, value=children)
    if isinstance(value, list):
        return replace(node, value=[_fill_placeholders(child, values) for child in value])
    if not isinstance(value, str) or "{" not in value:
        return node
    if value.startswith("{") and value.endswith("}") and value[1:-1] in values:
        return values[value[1:-1]]

    def fill(match: re.Match[str]) -> str:
        return _as_text(values[match[1]]) if match[1] in values else match[0]

    return replace(node, value=re.sub(r"\{(\w+)\}", fill, value))


def _as_text(node: YamlNode) -> str:
    if isinstance(node.value, list):
        return ",".join(map(_as_text, node.value))
    return str(node.plain())


def _too_many_variants(node: YamlNode) -> InputError:
    message = f"has more variants than the limit of {MAX_ENTRIES}"
    return InputError.of(
        "input-too-large", message, "Split the recipe into several files.", line_of(node)
    )
