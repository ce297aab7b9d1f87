"""What the agent runs for a planned process, and the name that it knows the process by."""

from dataclasses import asdict, replace
from typing import Any

from orchestrator.containers import Launch, Runtime, runtime_for
from orchestrator.control.deploy.simulation import simulated_process, with_interpreter_mounted
from orchestrator.plan import Process
from orchestrator.plan.secrets import secrets_of, with_secrets_in_env
from orchestrator.store.deployments import Deployment


def process_id(deployment: Deployment, process: Process) -> str:
    return f"{deployment.id}/{deployment.instance(process).id}"


def runtime_of(deployment: Deployment) -> Runtime:
    plan, cluster = deployment.plan, deployment.cluster
    if not deployment.simulated:
        return runtime_for(plan.container, cluster, plan.image)
    # A rehearsal downloads nothing, so it uses only an image that is a path on the nodes.
    is_on_disk = (plan.image or "").startswith("/")
    return runtime_for(
        plan.container if is_on_disk else "none", with_interpreter_mounted(cluster), plan.image
    )


def agent_launch(deployment: Deployment, process: Process) -> dict[str, Any]:
    launch = _launch(deployment, process, deployment.id, deployment.instance(process).id)
    # Some routers' launchers exit and leave a child serving. A worker that does so has failed.
    return asdict(launch) | {"may_detach": process.role == "router"}


def fingerprint(deployment: Deployment, process: Process) -> str:
    """Equal for two processes if one of them can stand in for the other."""
    plan, cluster = deployment.plan, deployment.cluster
    # A rehearsal runs no image, and restarts for a new one as the real thing would.
    image = plan.image if plan.container != "none" else None
    place = (process.host, process.gpus, cluster.transport, cluster.work_dir)
    return repr((place, image, _launch(deployment, process, "", "")))


def _launch(deployment: Deployment, process: Process, deployment_id: str, name: str) -> Launch:
    plan = deployment.plan
    if deployment.simulated:
        process = simulated_process(process, plan.engine)
    process = with_secrets_in_env(replace(process, name=name), secrets_of(plan))
    model = None if deployment.simulated else plan.model
    return runtime_of(deployment).launch(process, model, deployment_id)
