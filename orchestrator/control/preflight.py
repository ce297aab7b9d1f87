"""What happens on the nodes before anything starts, and `orch doctor`, which only looks."""

from orchestrator.config.cluster import ClusterFile
from orchestrator.config.layers import LayeredTopology
from orchestrator.control.display import Display
from orchestrator.control.doctor.examine import Examination, Findings, as_diagnostics
from orchestrator.control.doctor.survey import survey
from orchestrator.control.fleet import Fleet, Node
from orchestrator.control.launches import runtime_of
from orchestrator.control.prepare import NO_CLUSTER, Prepared, prepared
from orchestrator.diagnostics import RunError
from orchestrator.store.deployments import DeploymentStore

PULL_SECONDS = 2 * 3600


def preflight(ready: Prepared, display: Display, *, check: bool) -> None:
    runtime = runtime_of(ready.deployment)
    if not check:
        return None if runtime.pulls_at_start else _pull(ready, display)
    examination = Examination(
        ready.deployment.cluster, ready.fleet, ready.surveys, ready.deployment
    )
    _raise_or_report(examination.of_nodes(), display)
    _pull(ready, display)
    if not ready.deployment.simulated:
        display.say("Checking that the engine accepts the flags")
    return _raise_or_report(examination.of_software(), display)


def _raise_or_report(findings: Findings, display: Display) -> None:
    diagnostics = as_diagnostics(findings)
    if any(diagnostic.level == "error" for diagnostic in diagnostics):
        raise RunError(*diagnostics)
    display.report(diagnostics)


def _pull(ready: Prepared, display: Display) -> None:
    """Everywhere first, so that no worker waits on its peer's download."""
    runtime, plan = runtime_of(ready.deployment), ready.deployment.plan

    def pull(node: Node) -> None:
        inspect, command = runtime.inspect_image(), runtime.pull_image(node.host)
        if not command or (inspect and node.call("run", argv=inspect)[0] == 0):
            return
        display.say(f"Pulling {plan.image} on {node.host}")
        status, output = node.call("run", PULL_SECONDS + 60, argv=command, seconds=PULL_SECONDS)
        if status:
            message = f"{node.host}: cannot pull {plan.image}: {output[-400:]}"
            raise RunError.of(
                "pull", message, "Check image, and that the node may reach its registry."
            )

    if runtime.shares_images:
        pull(ready.fleet[plan.hosts[0]])
    ready.fleet.each(pull)


def doctor(
    topology: LayeredTopology | None,
    cluster: ClusterFile,
    store: DeploymentStore,
    *,
    simulated: bool,
) -> Findings:
    if topology:
        with prepared(topology, cluster, store, simulated=simulated, tolerant=True) as ready:
            examination = Examination(
                ready.deployment.cluster, ready.fleet, ready.surveys, ready.deployment
            )
            nodes, software = examination.of_nodes(), examination.of_software()
        return {host: list(dict.fromkeys(nodes[host] + software[host])) for host in nodes}
    if not cluster.spec.hosts:
        raise NO_CLUSTER
    with Fleet(cluster.spec, cluster.spec.hosts) as fleet:
        surveys = fleet.attempt(lambda node: survey(node, cluster.spec.interface, hardware=True))
        return Examination(cluster.spec, fleet, surveys, None).of_nodes()
