"""The YAML files behind a command: those on the disk, or those that an earlier command read."""

import os
from collections.abc import Mapping
from pathlib import Path

from orchestrator.spec.schema.sweep import SizedFor, Sweep
from orchestrator.spec.schema.validation import validate
from orchestrator.spec.yaml.node import Bare, YamlNode
from orchestrator.spec.yaml.reader import read_file


class FileCache:
    """Reads each file once. Given `frozen` files, it finds no others."""

    def __init__(self, frozen: Mapping[str, YamlNode] | None = None) -> None:
        self._is_frozen = frozen is not None
        self.nodes = dict(frozen or {})  # by absolute path

    def has(self, path: Path) -> bool:
        if self._is_frozen:
            return os.path.abspath(path) in self.nodes
        return os.path.exists(path) and not os.path.isdir(path)

    def read(self, path: Path, label: str) -> YamlNode:
        if (key := os.path.abspath(path)) not in self.nodes:
            node = read_file(path, label)
            is_of_a_run = path.name == "topology.yaml" and path.with_name("run.json").exists()
            self.nodes[key] = _sized_as_it_ran(node) if is_of_a_run else node
        return self.nodes[key]


def _sized_as_it_ran(node: YamlNode) -> YamlNode:
    """Adds sized_for, taken from the sweep, to a run's topology from an earlier release."""
    if node.has("sized_for") or not (isinstance(node.value, dict) and node.has("sweep")):
        return node
    sizes = SizedFor().grown_to_fit(validate(Sweep, node.value["sweep"]))
    pinned = {name: YamlNode(Bare(size), node.file) for name, size in sizes if size}
    return node.overlay(YamlNode({"sized_for": YamlNode(pinned, node.file)}, node.file, node.line))
