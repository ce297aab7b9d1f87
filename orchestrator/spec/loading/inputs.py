"""What a command was given: a topology, a cluster, and the changes to them."""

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
from orchestrator.spec.loading.overrides import (
    fix_misnamed_dataset,
    parse_override,
)
from orchestrator.spec.loading.suite import Entry, Suite, load_suite
from orchestrator.spec.loading.topology import LayeredTopology, find_topology_file
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.serialization import NodeSerializer, deserialize_node


def _with_local_files(suite: Suite, model_dir: str | None) -> Suite:
    """Without `model_config`, the model's own config is read if this machine has it."""
    find = functools.cache(lambda model: local_checkpoint(model, model_dir))

    def completed(entry: Entry) -> Entry:
        topology = entry.topology
        if keys := fix_misnamed_dataset(topology.spec.sweep):
            topology = topology.with_override(
                parse_override(f"sweep={json.dumps(keys, ensure_ascii=False)}")
            )
        checkpoint = topology.checkpoint or find(topology.spec.model)
        return replace(entry, topology=replace(topology, checkpoint=checkpoint))

    return replace(suite, entries=list(map(completed, suite.entries)))


@dataclass(frozen=True)
class Inputs:
    topology: str
    overrides: Sequence[YamlNode] = ()
    entry: str | None = None
    cluster: Path | None = None
    hosts: str | None = None
    transport: str | None = None
    files: FileCache = field(default_factory=FileCache)

    def load_cluster(self) -> ClusterFile:
        return load_cluster(self.cluster, self.files, hosts=self.hosts, transport=self.transport)

    def load_topology(self) -> tuple[LayeredTopology, ClusterFile]:
        suite, cluster = self.load_suite()
        return suite.only(), cluster

    def load_suite(self) -> tuple[Suite, ClusterFile]:
        """Reports the faults of both files at once."""
        problems: list[Diagnostic] = []
        left_out: Sequence[Diagnostic] = ()
        try:
            suite = load_suite(self.topology, self.overrides, self.files).select(self.entry)
            left_out = suite.entries[0].topology.problems
        except InputError as error:
            problems += error.diagnostics
        try:
            cluster = self.load_cluster()
        except InputError as error:
            problems += error.diagnostics
        if problems:
            raise InputError(*left_out, *problems)
        return _with_local_files(suite, cluster.spec.model_dir), cluster

    def serialize(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Gives the inputs as JSON, with the files that have been loaded, and their secrets."""
        freezer = NodeSerializer([*self.files.nodes.values(), *self.overrides])
        document = {
            "topology": os.path.abspath(find_topology_file(self.topology, self.files)),
            "overrides": list(map(freezer.frozen, self.overrides)),
            "entry": self.entry,
            "cluster": self.cluster and os.path.abspath(self.cluster),
            "hosts": self.hosts,
            "transport": self.transport,
            "files": {path: freezer.frozen(node) for path, node in self.files.nodes.items()},
        }
        return document, freezer.env

    @classmethod
    def deserialize(cls, document: dict[str, Any]) -> Self:
        return cls(
            document["topology"],
            list(map(deserialize_node, document["overrides"])),
            document["entry"],
            document["cluster"] and Path(document["cluster"]),
            document["hosts"],
            document["transport"],
            FileCache({path: deserialize_node(node) for path, node in document["files"].items()}),
        )

    def changed_by(self, later: "Inputs") -> Self:
        """These inputs with the overrides of `later`, and any entry or hosts that it names."""
        return replace(
            self,
            overrides=[*self.overrides, *later.overrides],
            entry=later.entry or self.entry,
            hosts=later.hosts or self.hosts,
            transport=later.transport or self.transport,
        )

    def on_cluster(self, path: Path | None) -> Self:
        """These inputs with that cluster file, as it is on the disk now."""
        if path:
            self.files.nodes.pop(os.path.abspath(path), None)
        return replace(self, cluster=path, hosts=None, transport=None)
