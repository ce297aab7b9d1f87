"""A command as the node agent runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.config.cluster import Cluster
from orchestrator.plan import Plan, Process

MODEL_MOUNT = "/models"


@dataclass(frozen=True)
class ContainerCommands:
    """How to reach a container whose processes belong to a daemon."""

    find: tuple[str, ...]
    print_pid: tuple[str, ...]  # this and the next take the id that `find` prints
    remove: tuple[str, ...]
    print_image_digest: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: dict[str, str]
    container: ContainerCommands | None = None


# The last argument is the id of the deployment, by which its containers are found again.
Runtime = Callable[[Process, Plan, Cluster, str], Launch]


def run_directly(process: Process, plan: Plan, cluster: Cluster, deployment_id: str) -> Launch:
    return Launch(process.argv, process.env)
