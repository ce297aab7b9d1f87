"""The inputs of a command: a topology, a cluster file, and the options that change them."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.loading.checkpoint import local_checkpoint
from orchestrator.spec.loading.cluster import ClusterFile, load_cluster
from orchestrator.spec.loading.files import FileCache
from orchestrator.spec.loading.overrides import fix_misnamed_dataset, parse_override
from orchestrator.spec.loading.suite import Suite, load_suite
from orchestrator.spec.loading.topology import LayeredTopology, find_topology_file
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.serialization import NodeSerializer, deserialize_node


@dataclass(frozen=True)
class Inputs:
    """The files and options that a command was given, with methods that load them."""

    topology: str  # A path, the name of a shipped topology, or a run's folder.
    overrides: Sequence[YamlNode] = ()
    entry: str | None = None  # The value of --entry, which selects topologies from a suite.
    cluster: Path | None = None
    hosts: str | None = None  # This replaces the cluster file's `hosts`.
    transport: str | None = None  # This replaces the cluster file's `transport`.
    files: FileCache = field(default_factory=FileCache)

    def load_cluster(self) -> ClusterFile:
        return load_cluster(self.cluster, self.files, hosts=self.hosts, transport=self.transport)

    def load_topology(self) -> tuple[LayeredTopology, ClusterFile]:
        """Load one topology and the cluster. Raise InputError for a suite of several topologies."""
        suite, cluster = self.load_suite()
        return suite.only(), cluster

    def load_suite(self) -> tuple[Suite, ClusterFile]:
        """Load the suite and the cluster. One InputError reports the mistakes in both files."""
        errors: list[Diagnostic] = []
        recovered_errors: Sequence[Diagnostic] = ()
        try:
            suite = load_suite(self.topology, self.overrides, self.files).select(self.entry)
            recovered_errors = suite.entries[0].topology.problems
        except InputError as error:
            errors += error.diagnostics
        try:
            cluster = self.load_cluster()
        except InputError as error:
            errors += error.diagnostics
        if errors:
            raise InputError(*recovered_errors, *errors)
        return _complete_from_local_files(suite, cluster.spec.model_dir), cluster

    def serialize(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the inputs as JSON data, and the environment variables that hold their secrets.

        The data has the contents of every file that has been loaded so far, but no secret.
        """
        serializer = NodeSerializer([*self.files.nodes.values(), *self.overrides])
        document = {
            "topology": os.path.abspath(find_topology_file(self.topology, self.files)),
            "overrides": list(map(serializer.serialize, self.overrides)),
            "entry": self.entry,
            "cluster": os.path.abspath(self.cluster) if self.cluster else None,
            "hosts": self.hosts,
            "transport": self.transport,
            "files": {path: serializer.serialize(node) for path, node in self.files.nodes.items()},
        }
        return document, serializer.env

    @classmethod
    def deserialize(cls, document: dict[str, Any]) -> Self:
        """Rebuild the inputs that `serialize` stored, with their secrets from the environment."""
        overrides = list(map(deserialize_node, document["overrides"]))
        files = {path: deserialize_node(node) for path, node in document["files"].items()}
        return cls(
            topology=document["topology"],
            overrides=overrides,
            entry=document["entry"],
            cluster=Path(document["cluster"]) if document["cluster"] else None,
            hosts=document["hosts"],
            transport=document["transport"],
            files=FileCache(files),
        )

    def changed_by(self, later: "Inputs") -> Self:
        """Return these inputs plus the overrides, --entry, --hosts and --transport of `later`."""
        return replace(
            self,
            overrides=[*self.overrides, *later.overrides],
            entry=later.entry or self.entry,
            hosts=later.hosts or self.hosts,
            transport=later.transport or self.transport,
        )

    def on_cluster(self, path: Path | None) -> Self:
        """Return these inputs with another cluster file, which will be read anew from the disk."""
        if path:
            self.files.nodes.pop(os.path.abspath(path), None)
        return replace(self, cluster=path, hosts=None, transport=None)


def _complete_from_local_files(suite: Suite, model_dir: str | None) -> Suite:
    """Complete each topology of a suite with what the files on this machine tell.

    A topology without `model_config` gets its model's config.json, if this machine has that file.
    A dataset that the sweep names under `trace` is moved to `dataset`.
    """
    find_checkpoint = functools.cache(lambda model: local_checkpoint(model, model_dir))
    entries = []
    for entry in suite.entries:
        topology = entry.topology
        if changes := fix_misnamed_dataset(topology.spec.sweep):
            override = parse_override(f"sweep={json.dumps(changes, ensure_ascii=False)}")
            topology = topology.with_override(override)
        checkpoint = topology.checkpoint or find_checkpoint(topology.spec.model)
        entries.append(replace(entry, topology=replace(topology, checkpoint=checkpoint)))
    return replace(suite, entries=entries)
