"""Tries a change on a topology, so that only a change that works is advised."""

import functools

from orchestrator.adapters.engines import engine_for
from orchestrator.compiler.draft import draft_plan
from orchestrator.compiler.fit.assessment import Sized, assess
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.overrides import Override
from orchestrator.spec.plan.rules import Draft


def sized_after(draft: Draft, role: str, *changes: Override) -> Sized | None:
    """Compiles the topology with these changes, and sizes the role again.

    Returns None if the changes do not compile, or if they break one more of the engine's rules.
    """
    topology, cluster = draft.topology, draft.cluster.on([])
    try:
        for change in changes:
            topology = topology.with_override(change.node)
        changed = Draft(draft_plan(topology, cluster), topology, cluster)
    except InputError:
        return None
    if not _engine_errors(changed) <= _engine_errors(draft):
        return None
    return assess(changed).groups.get(role)


@functools.lru_cache(maxsize=4)
def _engine_errors(draft: Draft) -> set[str]:
    rules = engine_for(draft.plan.engine, draft.plan.engine_version).rules()
    return {
        rule.code
        for rule in rules
        for finding in rule.check(draft)
        if (finding.level or rule.level) == "error" or rule.code == "layout-changed"
    }
