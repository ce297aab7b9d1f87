"""Finds a key in a master config, and passes it to the reader for the key's framework."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.importers.description import Description
from orchestrator.importers.readers.inferencex.amd import AMD_FRAMEWORK, read_amd_key
from orchestrator.importers.readers.inferencex.nvidia import SRTCTL_FRAMEWORKS, read_nvidia_key
from orchestrator.importers.readers.sources import read_source
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.yaml.node import YamlNode


def read_inferencex(
    master: Path, models: Path | None, key: str, recipe_folders: Sequence[Path] = ()
) -> Description:
    """Import the benchmark named `key` in InferenceX's `master` config file as a suite.

    An AMD benchmark needs `models`, which is InferenceX's models.yaml. For an NVIDIA one, the
    srtctl recipes are looked for in `recipe_folders`, or else in the checkout that holds `master`.
    """
    node = _find_key(read_source(master), key)
    if node.plain()["framework"] != AMD_FRAMEWORK:
        return read_nvidia_key(key, node, master, recipe_folders)
    if not models:
        remedy = "Name InferenceX's amd_utils/models.yaml."
        message = f"a {AMD_FRAMEWORK} key needs this option"
        raise InputError.of("missing-key", message, remedy, Origin("--models"))
    return read_amd_key(key, node, master, read_source(models))


def _find_key(master: YamlNode, key: str) -> YamlNode:
    """Return the YAML of the benchmark named `key` in InferenceX's master config.

    If it is absent or cannot be imported, raise InputError and suggest others.
    """
    assert isinstance(master.value, dict)
    entries = {name: entry for name, entry in master.plain().items() if isinstance(entry, dict)}
    importable = [name for name, entry in entries.items() if _is_importable(entry)]
    if key in importable:
        return master.value[key]
    message = f'"{key}" is not a {AMD_FRAMEWORK} or srtctl key of {master.file}'
    remedy = (
        suggest(key, importable) or "Check the key, and that this is InferenceX's master config."
    )
    if framework := entries.get(key, {}).get("framework"):
        message += f": its framework is {framework}"
        if framework in SRTCTL_FRAMEWORKS:
            message += ", on one node"
        remedy = (
            f"These keys can be imported: {', '.join(importable[:12]) or 'this file has none'}."
        )
    raise InputError.of("bad-value", message, remedy, Origin("--key"))


def _is_importable(entry: dict[str, Any]) -> bool:
    if entry.get("framework") in SRTCTL_FRAMEWORKS:
        return str(entry.get("multinode")).lower() == "true"
    return entry.get("framework") == AMD_FRAMEWORK
