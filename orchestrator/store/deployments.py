"""The record of each deployment, under $ORCH_HOME. The nodes say what of it is alive."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.cluster import Cluster
from orchestrator.plan import Plan
from orchestrator.store.files import file_name, read_document, write_document, writing
from orchestrator.store.lock import locked


@dataclass(frozen=True)
class Deployment:
    id: str  # random, and on every process and container that it owns
    plan: Plan
    cluster: Cluster  # its env is in the plan
    topology: str  # flattened, with its secrets
    simulated: bool
    ready: bool = False

    @property
    def key(self) -> str:
        """Several jobs may each run the same topology."""
        job = self.cluster.slurm_job
        return f"{self.plan.name}@{job}" if job else self.plan.name

    @property
    def title(self) -> str:
        return self.plan.name + (" (simulated)" if self.simulated else "")


def default_home() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return Path(os.environ.get("ORCH_HOME") or state / "orch").absolute()


class DeploymentStore:
    """Owns every file name under the home folder. A `name` here is a deployment's key."""

    def __init__(self, home: Path) -> None:
        self.home = home

    def lock(self, name: str, purpose: str) -> AbstractContextManager[None]:
        """Held while processes are started or stopped."""
        return locked(self._folder("locks") / f"{file_name(name)}.change", purpose)

    def load_lock(self, name: str) -> AbstractContextManager[None]:
        """Held during a sweep, because two at once would spoil each other's figures."""
        return locked(self._folder("locks") / f"{file_name(name)}.load", "sweep")

    def logs(self, name: str) -> Path:
        """Where the logs of the last deployment of this name are kept once it is down."""
        return self._folder("logs") / file_name(name)

    def save(self, deployment: Deployment) -> None:
        write_document(self._path(deployment.key), deployment)

    def remove(self, name: str) -> None:
        with writing(self._path(name)):
            self._path(name).unlink(missing_ok=True)

    def get(self, name: str) -> Deployment | None:
        return self._read(self._path(name)) if self._path(name).exists() else None

    def all(self) -> list[Deployment]:
        return [self._read(path) for path in sorted(self._folder("deployments").glob("*.json"))]

    def _read(self, path: Path) -> Deployment:
        remedy = "Stop its servers by hand (docs/running.md says how to find them), then remove it."
        return read_document(path, Deployment, remedy)

    def _path(self, name: str) -> Path:
        return self._folder("deployments") / f"{file_name(name)}.json"

    def _folder(self, name: str) -> Path:
        # Private, because env blocks may hold tokens.
        with writing(self.home / name):
            (self.home / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.home / name
