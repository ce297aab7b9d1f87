"""What a command was given: a topology, a cluster, and the changes to them."""

import functools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from orchestrator.spec.config.checkpoint import local_checkpoint
from orchestrator.spec.config.cluster import ClusterFile, load_cluster
from orchestrator.spec.config.files import Files
from orchestrator.spec.config.freezing import Freezer, thawed
from orchestrator.spec.config.layers import (
    LayeredTopology,
    locate,
    option_override,
    parse_override,
)
from orchestrator.spec.config.node import YamlNode, nested
from orchestrator.spec.config.reader import read_text
from orchestrator.spec.config.suite import Entry, Suite, load_suite
from orchestrator.spec.config.user_files import misnamed_dataset
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin


class Override(NamedTuple):
    """A change to one key of a topology."""

    node: YamlNode
    option: str  # the word of a command line that makes this change

    @classmethod
    def parse(cls, assignment: str) -> Self:
        """`assignment` is what follows --set."""
        return cls(parse_override(assignment), f"--set={assignment}")

    @classmethod
    def of(cls, key: str, value: object) -> Self:
        """`value` is Python's. A string stays text, and is not read as YAML."""
        return cls.parse(f"{key}={json.dumps(value, ensure_ascii=False, default=_as_json)}")

    @classmethod
    def axis(cls, assignment: str) -> Self:
        """`assignment` is what follows --vary. It adds an axis to the matrix."""
        key, _, values = (part.strip() for part in assignment.partition("="))
        if not (key and values):
            remedy = "Write KEY=LIST, such as decode.parallel=TP8,DEP8."
            message = f'"{assignment}" has no values'
            raise InputError.of("bad-override", message, remedy, Origin("--vary"))
        listed = values if re.fullmatch(r"\[[^\[\]]*\]", values) else f"[{values}]"
        axis = read_text(f"{{{json.dumps(key)}: {listed}}}", "--vary", numbered=False)
        return cls(nested(["matrix"], axis), f"--vary={assignment}")

    @classmethod
    def shorthand(cls, name: str, key: str, value: object) -> Self:
        """For an option such as --isl, which stands for one key."""
        option = f"--{name}={value}"
        if isinstance(value, bool):
            option = f"--{name}" if value else f"--no-{name}"
        return cls(option_override(f"--{name}", key, value), option)


def _as_json(value: Any) -> object:
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)  # NumPy's, or a path


def _with_local_files(suite: Suite, model_dir: str | None) -> Suite:
    """Without `model_config`, the model's own config is read if this machine has it."""
    find = functools.cache(lambda model: local_checkpoint(model, model_dir))

    def completed(entry: Entry) -> Entry:
        topology = entry.topology
        if keys := misnamed_dataset(topology.spec.sweep):
            topology = topology.overridden(Override.of("sweep", keys).node)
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
    files: Files = field(default_factory=Files)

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
            suite = load_suite(self.topology, self.overrides, self.files).narrowed(self.entry)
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

    def frozen(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Gives the inputs as JSON, with the files that have been loaded, and their secrets."""
        freezer = Freezer([*self.files.nodes.values(), *self.overrides])
        document = {
            "topology": os.path.abspath(locate(self.topology, self.files)),
            "overrides": list(map(freezer.frozen, self.overrides)),
            "entry": self.entry,
            "cluster": self.cluster and os.path.abspath(self.cluster),
            "hosts": self.hosts,
            "transport": self.transport,
            "files": {path: freezer.frozen(node) for path, node in self.files.nodes.items()},
        }
        return document, freezer.env

    @classmethod
    def thawed(cls, document: dict[str, Any]) -> Self:
        return cls(
            document["topology"],
            list(map(thawed, document["overrides"])),
            document["entry"],
            document["cluster"] and Path(document["cluster"]),
            document["hosts"],
            document["transport"],
            Files({path: thawed(node) for path, node in document["files"].items()}),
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
