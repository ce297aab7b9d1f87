"""What the agent runs for a planned process, and the name that it knows the process by."""

from dataclasses import asdict
from typing import Any

from orchestrator.containers import Launch, Runtime, runtime_for
from orchestrator.control.simulation import simulated_process, with_interpreter_mounted
from orchestrator.plan import Process
from orchestrator.store.deployments import Deployment


def process_id(deployment: Deployment, process: Process) -> str:
    return f"{deployment.id}/{process.name}"


def runtime_of(deployment: Deployment) -> Runtime:
    plan, cluster = deployment.plan, deployment.cluster
    if not deployment.simulated:
        return runtime_for(plan.container, cluster, plan.image)
    # A rehearsal downloads nothing, so it uses only an image that is a path on the nodes.
    is_on_disk = (plan.image or "").startswith("/")
    return runtime_for(
        plan.container if is_on_disk else "none", with_interpreter_mounted(cluster), plan.image
    )


def launch_of(deployment: Deployment, process: Process) -> Launch:
    runtime, plan = runtime_of(deployment), deployment.plan
    if deployment.simulated:
        return runtime.launch(simulated_process(process, plan.engine), None, deployment.id)
    return runtime.launch(process, plan.model, deployment.id)


def agent_launch(deployment: Deployment, process: Process) -> dict[str, Any]:
    # Some routers' launchers exit and leave a child serving. A worker that does so has failed.
    return asdict(launch_of(deployment, process)) | {"may_detach": process.role == "router"}
