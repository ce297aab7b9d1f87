"""What the agent runs for a planned process, and the name that it knows the process by."""

from dataclasses import asdict
from typing import Any

from orchestrator.containers import RUNTIMES, Launch
from orchestrator.control.simulation import simulated_launch
from orchestrator.plan import Process
from orchestrator.store.deployments import Deployment


def process_id(deployment: Deployment, process: Process) -> str:
    return f"{deployment.id}/{process.name}"


def launch_of(deployment: Deployment, process: Process) -> Launch:
    plan = deployment.plan
    if deployment.simulated:
        return simulated_launch(process, plan.engine)
    return RUNTIMES[plan.container](process, plan, deployment.cluster, deployment.id)


def agent_launch(deployment: Deployment, process: Process) -> dict[str, Any]:
    # Some routers' launchers exit and leave a child serving. A worker that does so has failed.
    return asdict(launch_of(deployment, process)) | {"may_detach": process.role == "router"}
