"""Leaves a topology's faults out, so that the rules' findings can come with them."""

import itertools
from typing import NamedTuple

from orchestrator.spec.config.node import YamlNode, nested
from orchestrator.spec.config.schema import Fault
from orchestrator.spec.config.settings import WorkerSettings
from orchestrator.spec.config.values import ROLES
from orchestrator.spec.diagnostics import nearest

_SETTINGS = frozenset(WorkerSettings.model_fields)
# Without one of these, no rule could be trusted.
_INDISPENSABLE = ("engine", "engine_version", "model", "frontend", "cases", "waive")
# Without one of these, only the rules on spelling can.
_SIZES = (
    "parallel", "workers", "mtp", "mode", "packing", "hosts", "image", "limits", "sized_for",
    "model_config", "isl", "osl", "concurrency", "dataset", "trace",
)  # fmt: skip
_STAND_INS = {"parallel": "TP1", "concurrency": "1"}


class Salvaged(NamedTuple):
    node: YamlNode
    is_guessed: bool = False  # A size has gone, so the launch is not the one that was meant.


def without_fault(node: YamlNode, fault: Fault) -> Salvaged:
    """A fault that cannot be left out stays."""
    if not (path := fault.path):
        return Salvaged(node)
    if fault.diagnostic.code == "unknown-key" and node.has(*path):
        meant = nearest(str(path[-1]), _SIZES, cutoff=0.65)
        keys = [*map(str, path[:-1]), meant or ""]
        is_beside_it = meant and not node.has(*keys) and keys[0] in (*ROLES, "sweep")
        rest = node.without(*path)
        return Salvaged(_with_stand_in(rest, keys), True) if is_beside_it else Salvaged(rest)
    if path[0] != "services" and _SETTINGS.intersection(path):
        return Salvaged(node.without(*path), "limits" in path)
    # A list, a text or a service goes whole if a part of it is bad.
    keys = [str(key) for key in itertools.takewhile(lambda step: isinstance(step, str), path)]
    keys = keys[:2] if keys[0] == "services" else keys
    while keys and not node.has(*keys):
        keys.pop()
    if not keys or keys[0] in _INDISPENSABLE or keys[-1] in ROLES:
        return Salvaged(node)
    is_a_size = keys[-1] in (*_SIZES, "sweep")
    return Salvaged(_with_stand_in(node.without(*keys), keys), is_a_size)


def _with_stand_in(node: YamlNode, keys: list[str]) -> YamlNode:
    stand_in = _STAND_INS.get(keys[-1])
    return node.overlaid(nested(keys, YamlNode(stand_in, node.file))) if stand_in else node
