"""Turns a topology's roles into groups with a known size."""

from orchestrator.adapters.engines import Engine
from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Group
from orchestrator.spec.schema.topology import GroupSpec
from orchestrator.spec.schema.values import ROLES, Role

MAX_PROCESSES = 16384


def shape_groups(topology: LayeredTopology, gpus_per_node: int, engine: Engine) -> list[Group]:
    specs: dict[Role, GroupSpec] = {
        role: spec for role in ROLES if (spec := getattr(topology.spec, role))
    }
    if list(specs) not in (["prefill", "decode"], ["server"]):
        raise InputError.of(
            "bad-groups",
            f"the groups of workers are: {' and '.join(specs) or 'none'}",
            "Give both prefill and decode, or server alone: decode: {workers: 1, parallel: TP8}",
            topology.node.origin(*[role for role in ROLES if topology.node.has(role)][-1:]),
        )
    groups, problems = [], []
    for role, spec in specs.items():
        origin = topology.node.origin(role, "parallel")
        if not (parallel := spec.parallel or engine.default_parallel):
            remedy = 'Add a layout, such as "parallel: TP8".'
            problems.append(Diagnostic("error", "missing-key", "is missing", remedy, origin))
            continue
        gpus = parallel.gpus
        nodes = -(-gpus // gpus_per_node)
        if gpus % nodes:
            message = f"{parallel} does not divide evenly over {nodes} nodes"
            remedy = f"Use a multiple of gpus_per_node ({gpus_per_node}), or at most that many."
            problems.append(Diagnostic("error", "uneven-worker", message, remedy, origin))
        mtp = spec.mtp or 0
        if role == "prefill" and spec.mtp is None:
            mtp = engine.prefill_mtp(specs["decode"].mtp or 0)
        groups.append(
            Group(role, spec.workers, parallel.layout, gpus, nodes, mtp, mixed=parallel.mixed)
        )
    if (count := sum(group.workers * group.nodes for group in groups)) > MAX_PROCESSES:
        message = f"the topology has {count} processes, past the limit of {MAX_PROCESSES}"
        origin = topology.node.origin(groups[-1].role, "workers")
        problems.append(
            Diagnostic("error", "input-too-large", message, "Use fewer workers.", origin)
        )
    if problems:
        raise InputError(*problems)
    return groups
