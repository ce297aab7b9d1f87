"""The record of each deployment, under $ORCH_HOME. The nodes say what of it is alive."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.cluster import Cluster
from orchestrator.diagnostics import InputError, suggest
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
    def title(self) -> str:
        return self.plan.name + (" (simulated)" if self.simulated else "")


def default_home() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return Path(os.environ.get("ORCH_HOME") or state / "orch").absolute()


class DeploymentStore:
    """Owns every file name under the home folder."""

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
        write_document(self._path(deployment.plan.name), deployment)

    def remove(self, name: str) -> None:
        with writing(self._path(name)):
            self._path(name).unlink(missing_ok=True)

    def get(self, name: str) -> Deployment | None:
        return self._read(self._path(name)) if self._path(name).exists() else None

    def choose(self, name: str | None) -> Deployment | None:
        """The named deployment, else the only one. None if there are none at all."""
        if name and (named := self.get(name)):
            return named
        found = [self._read(path) for path in sorted(self._folder("deployments").glob("*.json"))]
        names = [deployment.plan.name for deployment in found]
        if name and found:
            raise InputError.of("no-deployment", f'"{name}" is not up', suggest(name, names))
        if len(found) > 1:
            message = f"{len(found)} deployments are up: {', '.join(names)}"
            raise InputError.of("several-deployments", message, "Pick one with --name.")
        return found[0] if found else None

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
