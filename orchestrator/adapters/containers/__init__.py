"""How each container runtime wraps a process. To add one, extend `Runtime` and list it here."""

from orchestrator.adapters.containers.apptainer import Apptainer
from orchestrator.adapters.containers.base import MODEL_MOUNT, Launch, Runtime
from orchestrator.adapters.containers.docker import Docker, Podman
from orchestrator.adapters.containers.pyxis import Pyxis
from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster

__all__ = ["MODEL_MOUNT", "Launch", "Runtime", "runtime_for", "runtime_of_process"]

RUNTIMES: dict[str, type[Runtime]] = {
    "none": Runtime,
    "docker": Docker,
    "podman": Podman,
    "apptainer": Apptainer,
    "pyxis": Pyxis,
}


def runtime_for(name: str, cluster: Cluster, image: str | None) -> Runtime:
    return RUNTIMES[name](cluster, image or "")


def runtime_of_process(name: str, cluster: Cluster, process: Process) -> Runtime:
    """A service with no image runs on its node."""
    return RUNTIMES[name if process.image else "none"](cluster, process.image or "", process.setup)
