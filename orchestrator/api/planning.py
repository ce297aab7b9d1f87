"""What can be known from files alone. Nothing here contacts a host."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from orchestrator.api.arguments import AnyPath, InputKeywords, inputs_from
from orchestrator.api.scripts import emit_scripts
from orchestrator.campaign.suite.schedule import Schedule, schedule_suite
from orchestrator.compiler import compile_plan, draft_plan
from orchestrator.compiler.differences import plan_differences
from orchestrator.compiler.explain import Explanation, explain
from orchestrator.compiler.node_facts import facts_of_launch
from orchestrator.compiler.rules import rules_for
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.suite import Suite
from orchestrator.spec.loading.topology import LayeredTopology, shipped_topologies
from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.difference import Difference
from orchestrator.spec.plan.facts import NO_FACTS, NodeFacts
from orchestrator.spec.plan.rules import Rule
from orchestrator.spec.plan.secrets import mask_plan

if TYPE_CHECKING:
    from orchestrator.deploy.records import DeploymentRecord

RUNNING = "running"


def plan(
    topology: AnyPath, *, strict: bool = False, sim: bool = False, **keywords: Unpack[InputKeywords]
) -> Plan:
    """Compiles a topology, or one entry of a suite. Secrets are masked in the result."""
    found = _as_rehearsed(*inputs_from(topology, **keywords).load_suite(), simulated=sim)
    return mask_plan(compile_plan(found[0].only(), found[1], strict=strict, simulated=sim))


def diff(a: AnyPath, b: AnyPath, **keywords: Unpack[InputKeywords]) -> list[Difference]:
    """Lists the settings that differ. Each side is a topology, a run's folder, or what is up."""

    launched = {side: launch for side in (a, b) if (launch := _launch_at(side))}
    # A topology is compiled for the other side's hardware, as `up` would compile it there.
    facts = next((facts for _, facts in launched.values()), NO_FACTS)

    def plan_of(side: AnyPath) -> Plan:
        if side in launched:
            return launched[side][0]
        return _unjudged(*inputs_from(side, **keywords).load_topology(), facts)

    return plan_differences(plan_of(a), plan_of(b))


def _launch_at(side: AnyPath) -> tuple[Plan, NodeFacts] | None:
    """Return the plan and the nodes' facts of a deployment or a run, or None for a topology."""
    if record := _running(side):
        return record.plan, facts_of_launch(record.plan, record.cluster)
    if not Path(side).is_dir():
        return None
    folder = RunFolder(Path(side))
    if recorded := folder.read_run().plan:
        return recorded, folder.read_node_facts()
    message = f"{side} is a run of a server that orch did not start"
    raise InputError.of("not-a-run", message, "Name a run that has a plan.")


@dataclass(frozen=True)
class Preview:
    """What `orch plan` shows."""

    name: str
    planned: Plan | Schedule
    has_hosts: bool
    scripts: list[Path]


def preview(
    topology: AnyPath,
    *,
    strict: bool,
    sim: bool,
    emit: Path | None,
    **keywords: Unpack[InputKeywords],
) -> Preview:
    """With `emit`, it writes a script for each process into that folder."""
    if sim and emit:
        message, remedy = "--emit writes the real commands", "Leave out --sim."
        raise InputError.of("bad-options", message, remedy)
    inputs = inputs_from(topology, **keywords)
    suite, cluster = _as_rehearsed(*inputs.load_suite(), simulated=sim)
    has_hosts = bool(cluster.spec.hosts)
    if not suite.is_plain and not emit and not (inputs.entry and len(suite.entries) == 1):
        from orchestrator.campaign.suite.run import check_entries  # a slow import

        planned = schedule_suite(suite, cluster, strict=strict, simulated=sim)
        if any(step.plan.sweep.concurrency for step in planned.steps):  # --conc may come later.
            check_entries(planned, simulated=sim, here=False)
        return Preview(suite.name, planned, has_hosts, [])
    compiled = compile_plan(suite.only(), cluster, strict=strict, simulated=sim)
    scripts = emit_scripts(compiled, cluster.spec, emit) if emit else []
    return Preview(suite.name, mask_plan(compiled), has_hosts, scripts)


def explanation(
    topology: AnyPath, name: str | None, **keywords: Unpack[InputKeywords]
) -> Rule | list[Explanation]:
    """Gives the rule with that code, or else where the settings with that name came from."""
    if record := _running(topology):
        layered, drafted = record.launched, mask_plan(record.plan)
    else:
        layered, cluster = inputs_from(topology, **keywords).load_topology()
        drafted = mask_plan(_unjudged(layered, cluster))
    rule = next((rule for rule in rules_for(drafted) if rule.code == name), None)
    return rule or explain(drafted, layered, name)


def _running(word: AnyPath) -> "DeploymentRecord | None":
    """`running` and `running:NAME` are what is up, and so is a name that no topology has."""
    if not isinstance(word, str) or os.path.exists(word) or word in shipped_topologies():
        return None
    from orchestrator.api.context import controller_for  # a slow import
    from orchestrator.api.deployments import running_record  # a slow import

    controller = controller_for(None)
    if word.partition(":")[0] != RUNNING:
        return controller.store.get(word)
    try:
        return running_record(controller, word.partition(":")[2] or None)
    except InputError as error:  # These commands have no --name.
        said = error.diagnostics[0]
        remedy = said.remedy.replace("--name", f"{RUNNING}:NAME")
        raise InputError(replace(said, remedy=remedy)) from None


def _as_rehearsed(
    suite: Suite, cluster: ClusterFile, *, simulated: bool
) -> tuple[Suite, ClusterFile]:
    """A rehearsal with no cluster has hosts on this machine."""
    if not simulated:
        return suite, cluster
    from orchestrator.deploy.records import default_home
    from orchestrator.deploy.simulation import (
        check_faults,
        suite_without_pinned_hosts,
        with_loopback_hosts,
    )

    suite = suite if cluster.spec.hosts else suite_without_pinned_hosts(suite)
    planned = schedule_suite(suite, cluster, simulated=True)
    for step in planned.steps:
        check_faults(step.plan)
    if cluster.spec.hosts:
        return suite, cluster
    return suite, with_loopback_hosts(cluster, suite.name, len(planned.hosts), default_home())


def _unjudged(topology: LayeredTopology, cluster: ClusterFile, facts: NodeFacts = NO_FACTS) -> Plan:
    """Compiles without applying the rules, so that a plan that breaks one can be explained."""
    drafted = draft_plan(topology, cluster, facts)
    if problems := [found for found in drafted.diagnostics if found.code != "too-few-hosts"]:
        raise InputError(*problems)
    return drafted
