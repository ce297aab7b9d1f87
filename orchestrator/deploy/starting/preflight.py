"""What happens on the nodes before anything starts, and `orch doctor`, which only looks."""

import shlex
from collections.abc import Iterator

from orchestrator.adapters.containers import Runtime
from orchestrator.compiler.rules.model import CODES as MODEL_CODES
from orchestrator.deploy.doctor.examine import Examination, Scope
from orchestrator.deploy.doctor.findings import Findings, as_diagnostics
from orchestrator.deploy.doctor.software import SoftwareExamination
from orchestrator.deploy.doctor.survey import Survey, survey
from orchestrator.deploy.fleet import Node
from orchestrator.deploy.fleet.launches import runtimes_on
from orchestrator.deploy.live import Controller, LiveDeployment
from orchestrator.deploy.prepare import NO_CLUSTER, prepare_deployment
from orchestrator.deploy.selection import readable_footprints
from orchestrator.progress.events import Progress
from orchestrator.progress.reporter import Show
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.suite import Suite

PULL_SECONDS = 2 * 3600


def preflight(live: LiveDeployment, *, check: bool, scope: Scope | None = None) -> None:
    """Without `check`, it only pulls an image that would not be pulled at the start."""
    examination = Examination(live.record.cluster, live.fleet, live.surveys, live.record, scope)

    def raise_or_report(findings: Findings) -> None:
        diagnostics = as_diagnostics(findings)
        if errors := {found.code for found in diagnostics if found.level == "error"}:
            is_taken = errors & {"node-ports", "node-gpus"}
            raise RunError(*diagnostics, *(_neighbours(live) if is_taken else ()))
        live.reporter.report(diagnostics)

    with live.reporter.steps() as show:
        if check:
            show(Progress("checking the nodes"))
            raise_or_report(examination.of_nodes())
        _pull(live, show, everything=check)
        if check:
            show(Progress("checking the software on the nodes"))
            raise_or_report(_examine_software(live, scope))


def _examine_software(live: LiveDeployment, scope: Scope | None) -> Findings:
    starting = scope.starting if scope else live.plan.processes
    return SoftwareExamination(live.record, starting).of(live.fleet, live.surveys)


def _neighbours(live: LiveDeployment) -> Iterator[Diagnostic]:
    own = readable_footprints(live.controller)[0]
    for host, found in live.surveys.items():
        for tenant in found.tenants if isinstance(found, Survey) else ():
            if tenant.id not in (each.id for each in own):
                yield Diagnostic("note", "other-deployment", f"{host} is held by {tenant}")
    for other in own:
        shared = [host for host in other.hosts if host in live.plan.on_host]
        if shared and other.key != live.record.key:
            message = f"your deployment {other.key} is also on {', '.join(shared[:8])}"
            remedy = f"To stop it: orch down --name {shlex.quote(other.key)}"
            yield Diagnostic("note", "other-deployment", message, remedy)


def _pull(live: LiveDeployment, show: Show, *, everything: bool) -> None:
    """Pulls on every host first, so that no worker waits on its peer's download."""
    wanted = {
        host: [r for r in runtimes_on(live.record, host) if everything or not r.pulls_at_start]
        for host in live.plan.hosts
    }

    def pull(node: Node, runtime: Runtime) -> None:
        inspect, command = runtime.inspect_image(), runtime.pull_image(node.host)
        if not command or (inspect and node.call("run", argv=inspect)[0] == 0):
            return
        live.reporter.say(f"Pulling {runtime.image} on {node.host}")
        show(Progress("pulling the image"))
        status, output = node.call("run", PULL_SECONDS + 60, argv=command, seconds=PULL_SECONDS)
        if status:
            message = f"{node.host}: cannot pull {runtime.image}: {output[-400:]}"
            raise RunError.of(
                "pull", message, "Check image, and that the node may reach its registry."
            )

    def pull_all(node: Node) -> None:
        for runtime in wanted[node.host]:
            pull(node, runtime)

    shared = {
        r.image: (host, r) for host in reversed(wanted) for r in wanted[host] if r.shares_images
    }
    for host, runtime in shared.values():
        pull(live.fleet[host], runtime)
    live.fleet.each(pull_all)


def examine_for(
    controller: Controller, suite: Suite, cluster: ClusterFile, *, simulated: bool
) -> tuple[Findings, list[Diagnostic]]:
    """Makes every check that a launch would make, of the nodes and of the model as they have it."""
    with prepare_deployment(
        controller, suite.only(), cluster, simulated=simulated, tolerant=True, alias=suite.name
    ) as live:
        up = controller.store.get(live.record.key)
        scope = Scope(live.plan.processes, up.plan.processes if up else ())
        examination = Examination(live.record.cluster, live.fleet, live.surveys, live.record, scope)
        nodes, software = examination.of_nodes(), _examine_software(live, scope)
    findings = {host: list(dict.fromkeys(nodes[host] + software[host])) for host in nodes}
    return findings, [found for found in live.plan.diagnostics if found.code in MODEL_CODES]


def examine_cluster(controller: Controller, cluster: ClusterFile) -> Findings:
    """Checks every host against what the cluster file claims."""
    if not cluster.spec.hosts:
        raise NO_CLUSTER
    with controller.connect(cluster.spec, cluster.spec.hosts) as fleet:
        surveys = fleet.attempt(lambda node: survey(node, cluster.spec, hardware=True))
        return Examination(cluster.spec, fleet, surveys, None).of_nodes()
