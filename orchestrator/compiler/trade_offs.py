"""Tells a shipped topology's known trade-offs from the warnings that the user's changes caused.

A finding is a known trade-off if the shipped files alone have it too, without the user's files,
options and cluster.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator.compiler.compile import compile_plan
from orchestrator.compiler.rules.model import CODES as MODEL_CODES
from orchestrator.spec.assets import TOPOLOGIES
from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology, merge_layers
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.yaml.node import YamlNode


@dataclass(frozen=True)
class TradeOffs:
    """The warnings that an example topology bundled with orch has before the user changes it.

    `diagnostic in trade_offs` tells such a known warning from one that the user caused.
    """

    topology: str = ""  # The shipped topology's name, as `orch plan` takes it.
    findings: frozenset[object] = frozenset()
    benchmark_only: tuple[str, ...] = ()  # The settings that make the model's text meaningless.

    def __contains__(self, diagnostic: Diagnostic) -> bool:
        return _identity(diagnostic) in self.findings


def known_trade_offs(topology: LayeredTopology) -> TradeOffs:
    """Return the warnings that this topology inherits from an example that is bundled with orch.

    They are those of the example when it is compiled alone. The result is empty if the topology
    neither is nor extends such an example.
    """
    shipped = [layer.node for layer in topology.files if _is_shipped(layer.node.file)]
    # The files in subfolders, such as recipes/, have no layout and so cannot be planned alone.
    names = [Path(node.file).stem for node in shipped if "/" not in node.file]
    if not names:
        return TradeOffs()
    no_cluster = ClusterFile(Cluster(), YamlNode({}, "the default cluster"))
    try:
        plan = compile_plan(merge_layers(shipped, (), names[-1]), no_cluster)
    except InputError:
        return TradeOffs()
    findings = frozenset(map(_identity, plan.diagnostics))
    return TradeOffs(names[-1], findings, tuple(plan.benchmark_only))


def _is_shipped(label: str) -> bool:
    """Return whether a path names a topology file bundled with orch, and not a user's copy."""
    path = TOPOLOGIES / label
    if not (path.is_file() and path.resolve().is_relative_to(TOPOLOGIES)):
        return False
    return not Path(label).exists() or path.samefile(label)


def _identity(diagnostic: Diagnostic) -> object:
    """Return a key that is equal for the same finding about the same line of the same file.

    Numbers in the message are ignored, because most of them change with the sweep's concurrency
    although the finding does not. They count only in a finding about whether the model fits.
    """
    message = diagnostic.message
    if diagnostic.code not in MODEL_CODES:
        message = re.sub(r"\d[\d,.]*", "", message)
    return diagnostic.level, diagnostic.code, diagnostic.origin, message
