"""Removes the invalid values from a topology, so that the rest of it can still be checked.

The user then sees the schema's errors and the compiler's errors together, in one attempt.
"""

import itertools
from typing import NamedTuple

from orchestrator.spec.diagnostics import Diagnostic, nearest
from orchestrator.spec.schema.settings import WorkerSettings
from orchestrator.spec.schema.topology import Topology
from orchestrator.spec.schema.validation import Fault, find_faults
from orchestrator.spec.schema.values import ROLES
from orchestrator.spec.yaml.node import YamlNode, nest_under

_SETTING_KEYS = frozenset(WorkerSettings.model_fields)
# These keys are never removed, because none of the compiler's rules can be trusted without them.
_ESSENTIAL_KEYS = ("engine", "engine_version", "model", "frontend", "cases", "waive")
# These keys size the launch. Once one is removed, only the rules about spelling can be trusted.
_SIZE_KEYS = (
    "parallel", "workers", "mtp", "mode", "packing", "hosts", "image", "limits", "sized_for",
    "model_config", "isl", "osl", "concurrency", "dataset", "trace",
)  # fmt: skip
# The compiler needs a value for these keys, so a removed one is replaced.
_PLACEHOLDERS = {"parallel": "TP1", "concurrency": "1"}


class Recovery(NamedTuple):
    """A topology's file without its invalid values, and the errors about those values."""

    node: YamlNode
    errors: list[Diagnostic]
    lost_a_size: bool  # A key that sizes the launch is gone, so the launch is not the intended one.


def remove_invalid_values(node: YamlNode) -> Recovery:
    """Remove each value that the topology schema rejects, unless the topology cannot do without it.

    So the node that is returned may still be invalid.
    """
    faults = find_faults(Topology, node)
    lost_a_size = False
    for fault in faults:
        node, was_a_size = _remove_fault(node, fault)
        lost_a_size |= was_a_size
    return Recovery(node, [fault.diagnostic for fault in faults], lost_a_size)


def _remove_fault(node: YamlNode, fault: Fault) -> tuple[YamlNode, bool]:
    """Remove one invalid value from a topology's YAML, so that the rest can still be checked.

    Also return whether the value affects the deployment's size or limits, as `workers` does.
    """
    path = fault.path
    if not path:
        return node, False
    if fault.diagnostic.code == "unknown-key" and node.has(*path):
        return _remove_unknown_key(node, path)
    if path[0] != "services" and _SETTING_KEYS.intersection(path):
        return node.without(*path), "limits" in path
    # If a part of a list or of a service is invalid, the whole list or service is removed.
    keys = [str(key) for key in itertools.takewhile(lambda step: isinstance(step, str), path)]
    if keys[0] == "services":
        keys = keys[:2]
    while keys and not node.has(*keys):
        keys.pop()
    if not keys or keys[0] in _ESSENTIAL_KEYS or keys[-1] in ROLES:
        return node, False
    return _add_placeholder(node.without(*keys), keys), keys[-1] in (*_SIZE_KEYS, "sweep")


def _remove_unknown_key(node: YamlNode, path: tuple[str | int, ...]) -> tuple[YamlNode, bool]:
    """Remove the unknown key at `path` from a topology's YAML, so that the rest can be checked.

    Also return whether it looks like a misspelling of a missing key that sizes a role or the sweep.
    """
    rest = node.without(*path)
    intended = nearest(str(path[-1]), _SIZE_KEYS, cutoff=0.65)
    if not intended:
        return rest, False
    keys = [*map(str, path[:-1]), intended]
    if node.has(*keys) or keys[0] not in (*ROLES, "sweep"):
        return rest, False
    return _add_placeholder(rest, keys), True


def _add_placeholder(node: YamlNode, keys: list[str]) -> YamlNode:
    """Put a dummy value at `keys` in a topology's YAML, if no plan can be made without that key."""
    placeholder = _PLACEHOLDERS.get(keys[-1])
    return node.overlay(nest_under(keys, YamlNode(placeholder, node.file))) if placeholder else node
