"""How each container runtime wraps a process. To add one, write a `Runtime` and list it here."""

from orchestrator.containers.base import MODEL_MOUNT, Launch, Runtime, run_directly
from orchestrator.containers.docker import run_in_docker

RUNTIMES: dict[str, Runtime] = {"docker": run_in_docker, "none": run_directly}

__all__ = ["MODEL_MOUNT", "RUNTIMES", "Launch"]
