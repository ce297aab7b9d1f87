"""How each container runtime wraps a process's command. Start at `base.Runtime.launch`.

To add a runtime, subclass `Runtime` in a new module and list it below. Add its name to
`RuntimeName` in `spec/schema/cluster.py` too, so that a cluster file may ask for it.
"""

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
    """Return the adapter that runs an image under the named container runtime."""
    return RUNTIMES[name](cluster, image or "")


def runtime_of_process(name: str, cluster: Cluster, process: Process) -> Runtime:
    """Return the adapter that runs a process, with its image and set-up script, under a runtime.

    A process with no image, such as etcd, runs directly on its node whatever `name` says.
    """
    return RUNTIMES[name if process.image else "none"](cluster, process.image or "", process.setup)
