"""Checks on the nodes that cost a second, made before a launch that costs half an hour."""

import sys
from collections.abc import Iterator

from orchestrator.control.fleet import Fleet, Node
from orchestrator.control.launches import launch_of
from orchestrator.control.simulation import PYTHON
from orchestrator.diagnostics import Diagnostic, RunError
from orchestrator.plan import Process
from orchestrator.store.deployments import Deployment


def preflight(deployment: Deployment, fleet: Fleet) -> None:
    def check(node: Node) -> list[Diagnostic]:
        processes = deployment.plan.on_host[node.host]
        return [*_program(deployment, processes[0], node), *_ports(processes, node)]

    if problems := [problem for found in fleet.each(check).values() for problem in found]:
        raise RunError(*problems)


def _ports(processes: list[Process], node: Node) -> Iterator[Diagnostic]:
    for process in processes:
        wanted = list(process.ports.values())
        for port in node.call("busy_ports", address=process.address, ports=wanted):
            yield Diagnostic(
                "error",
                "port-in-use",
                f"{node.host}: port {port}, which {process.name} needs, is in use",
                f"See who has it with `ss -ltnp sport = :{port}` there, "
                "or change ports in the cluster file.",
            )


def _program(deployment: Deployment, process: Process, node: Node) -> Iterator[Diagnostic]:
    launch = launch_of(deployment, process)
    if deployment.simulated:
        status, output = node.call("run", argv=[*PYTHON, "-c", "import orchestrator.simulator"])
        problem = (
            f"cannot run the simulator with {sys.executable}: {output[-300:]}" if status else ""
        )
        remedy = "Install orch at a path that every node shares, or use --sim with no cluster."
    elif launch.container:
        status, output = node.call("run", argv=launch.container.find)
        problem = f"cannot use {deployment.plan.container}: {output[-300:]}" if status else ""
        remedy = 'Get access to it there, or set "container: none" for an installed engine.'
    else:
        found = node.call("which", program=launch.argv[0], path=launch.env.get("PATH"))
        problem = "" if found else f"there is no {launch.argv[0]}"
        remedy = "Set python in the cluster file to the interpreter that has the engine."
    if problem:
        yield Diagnostic("error", "missing-program", f"{node.host}: {problem}", remedy)
