"""Drafts a plan, and has the rules judge it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from orchestrator.adapters.engines import engine_for
from orchestrator.compiler.draft import draft_plan
from orchestrator.compiler.fit.assessment import assess
from orchestrator.compiler.rules import check_rules
from orchestrator.compiler.rules.model import CODES as MODEL_CODES
from orchestrator.spec.diagnostics import Diagnostic, InputError, Level
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Group, Plan
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.plan.secrets import mask_diagnostics

# These hold whatever the layout and the load.
_OF_SPELLING = (
    "placeholder", "unknown-flag", "unknown-variable", "removed-variable", "unknown-dtype",
    "unknown-config-key", "unknown-connector", "misspelt-option", "bad-flag-value",
    "bad-variable-value",
)  # fmt: skip


def compile_plan(
    topology: LayeredTopology,
    cluster: ClusterFile,
    addresses: Mapping[str, str] | None = None,
    *,
    strict: bool = False,
    simulated: bool = False,
    loaded: Plan | None = None,
) -> Plan:
    """Raises InputError with every finding if there is an error or, with `strict`, a warning.

    `addresses` is what each host binds and advertises. Without it, host names stand in. The
    workers of a `loaded` plan keep their places.
    """
    plan = draft_plan(topology, cluster, addresses, loaded)
    draft = Draft(plan, topology, cluster)
    judged = map(_in_a_rehearsal, check_rules(draft)) if simulated else check_rules(draft)
    found = dict.fromkeys([*plan.diagnostics, *judged])
    if topology.is_guessed:
        sure = (each for each in found if each.code in _OF_SPELLING)
        found = dict.fromkeys([*topology.problems, *sure])
    shown = mask_diagnostics(plan, found)
    diagnostics = sorted(shown, key=lambda diagnostic: get_args(Level).index(diagnostic.level))
    worst = diagnostics[0].level if diagnostics else None
    if strict and worst == "warning":
        remedy = "Mend them, or list their codes under waive in the topology."
        diagnostics.append(Diagnostic("error", "strict", "--strict allows no warnings", remedy))
    if any(diagnostic.level == "error" for diagnostic in diagnostics):
        raise InputError(*diagnostics)
    groups = tuple(_as_it_runs(draft, group) for group in plan.groups)
    return replace(plan, groups=groups, diagnostics=tuple(diagnostics))


def _in_a_rehearsal(found: Diagnostic) -> Diagnostic:
    """The simulator loads no model, so one that would not fit stops nothing."""
    is_moot = found.level == "error" and found.code in MODEL_CODES
    return replace(found, level="warning") if is_moot else found


def _as_it_runs(draft: Draft, group: Group) -> Group:
    used = engine_for(draft.plan.engine, draft.plan.engine_version).effective(draft, group)
    sizes, sized = (used.dp, used.ep), assess(draft).groups.get(group.role)
    return replace(
        group,
        changed_sizes=None if sizes == group.sizes else sizes,
        fit=sized.fit if sized else None,
        request_limit=used.settings.number(used.requests_per_rank.key),
        requests_per_rank=used.stated_requests_per_rank,
    )
