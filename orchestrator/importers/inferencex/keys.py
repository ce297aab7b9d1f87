"""Finds a key of a master config, and the importer for its framework."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.importers.inferencex.nvidia import FRAMEWORKS, NvidiaSuite
from orchestrator.importers.inferencex.suite import FRAMEWORK, AmdSuite
from orchestrator.importers.source import Imported, read_source
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.yaml.node import YamlNode


def import_inferencex(
    master: Path, models: Path | None, key: str, recipes: Sequence[Path] = ()
) -> Imported:
    node = _entry(read_source(master), key)
    if node.plain()["framework"] != FRAMEWORK:
        (nvidia := NvidiaSuite(node, master, recipes)).write(key)
        return nvidia.made
    if not models:
        message, remedy = f"a {FRAMEWORK} key needs it", "Name InferenceX's amd_utils/models.yaml."
        raise InputError.of("missing-key", message, remedy, Origin("--models"))
    (amd := AmdSuite(node, read_source(models))).write(key, master.name)
    return amd.made


def _entry(master: YamlNode, key: str) -> YamlNode:
    assert isinstance(master.value, dict)
    entries = {name: entry for name, entry in master.plain().items() if isinstance(entry, dict)}
    usable = [
        name
        for name, entry in entries.items()
        if entry.get("framework") == FRAMEWORK
        or (entry.get("framework") in FRAMEWORKS and str(entry.get("multinode")).lower() == "true")
    ]
    if key in usable:
        return master.value[key]
    message = f'"{key}" is not a {FRAMEWORK} or srtctl key of {master.file}'
    remedy = suggest(key, usable) or "Check the key, and that this is InferenceX's master config."
    if framework := entries.get(key, {}).get("framework"):
        message += f": its framework is {framework}" + (", on one node" * (framework in FRAMEWORKS))
        remedy = f"Only those can be imported: {', '.join(usable[:12]) or 'this file has none'}."
    raise InputError.of("bad-value", message, remedy, Origin("--key"))
