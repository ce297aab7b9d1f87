"""The record of each deployment, under $ORCH_HOME. The nodes say what of it is alive."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.results.store.files import (
    DamagedFileError,
    encode_document,
    read_document,
    translate_write_errors,
    write_file,
)
from orchestrator.results.store.lock import hold_lock, lock_purpose
from orchestrator.results.store.migrations import upgrade_plan
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.loading.topology import LayeredTopology, merge_layers
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.fit import Capacity
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.yaml.reader import read_text

T = TypeVar("T")

_LANE = re.compile(r"\.lane\d+$")


@dataclass(frozen=True)
class Instance:
    """One start of a process. It keeps its id if a later plan gives it another name."""

    id: str
    has_served: bool = False  # as a part of a deployment that became ready


@dataclass(frozen=True)
class Starter:
    """What started a deployment. This decides which later commands may take it over."""

    run_folder: str = ""  # the folder of the `run` or `tune` that owns it; empty for `up`
    named_after: str = ""  # the topology file, if only its file name gave the deployment's name


@dataclass(frozen=True)
class DeploymentRecord:
    id: str  # random, and on every process and container that it owns
    plan: Plan
    cluster: Cluster  # its env is in the plan
    topology: str  # flattened, with its secrets
    simulated: bool
    ready: bool = False
    revision: int = 0  # how often processes have been replaced
    instances: dict[str, Instance] = field(default_factory=dict)  # by process name
    alias: str = ""  # the name of a run's or a suite's deployment, which carries many plans in turn
    capacities: list[Capacity] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)  # what --set and its like gave, by key
    starter: Starter | None = None  # None in the record of an earlier release
    canary_failure: str = ""  # why `up` took its answers for nonsense, if it did

    @property
    def belongs_to_a_run(self) -> bool:
        """Whether `run` or `tune` started it. In earlier releases only they gave an alias."""
        return bool(self.starter.run_folder if self.starter else self.alias)

    @property
    def launched(self) -> LayeredTopology:
        return merge_layers(
            [read_text(self.topology, f"what {self.name} runs", numbered=False)], (), self.plan.name
        )

    @property
    def name(self) -> str:
        return self.alias or self.plan.name

    @property
    def key(self) -> str:
        return key_of(self.name, self.cluster)

    @property
    def family(self) -> str:
        """The key that the lanes of one suite share."""
        return key_of(_LANE.sub("", self.alias) or self.name, self.cluster)

    @property
    def title(self) -> str:
        carried = f" with {self.plan.name}" if self.name != self.plan.name else ""
        return self.name + carried + (" (simulated)" if self.runs_no_model else "")

    @property
    def runs_no_model(self) -> bool:
        """Whether it is a rehearsal, or has a mock engine. Either way its results are simulated."""
        return self.simulated or self.plan.is_mock

    def instance(self, process: Process) -> Instance:
        new = f"{process.name}_{self.revision}" if self.revision else process.name
        return self.instances.get(process.name) or Instance(new)


@dataclass(frozen=True)
class ProcessHandle:
    """A process as a teardown needs to know it."""

    name: str
    host: str
    id: str  # by which the agent knows it
    container: dict[str, Any] | None
    has_peers: bool  # other ranks of its worker, without which it dies
    is_service: bool = False


@dataclass(frozen=True)
class Footprint:
    """All that it takes to stop a deployment.

    It is stored beside the record and only ever gains optional keys, so that any release can stop
    what a later one started.
    """

    id: str
    name: str
    family: str
    title: str
    cluster: Cluster  # only the keys that say how to reach its nodes
    processes: list[ProcessHandle]
    secrets: list[str]  # to be masked in its logs

    @property
    def key(self) -> str:
        return key_of(self.name, self.cluster)

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(process.host for process in self.processes))


@dataclass(frozen=True)
class _WithFootprint:
    footprint: Footprint | None = None


def key_of(name: str, cluster: Cluster) -> str:
    """Several jobs may each run the same topology, so the key names the job too."""
    return f"{name}@{cluster.slurm_job}" if cluster.slurm_job else name


def lane_name(suite: str, lane: int) -> str:
    return f"{suite}.lane{lane}" if lane > 1 else suite


def default_home() -> Path:
    if home := os.environ.get("ORCH_HOME"):
        return Path(home).absolute()
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if state.startswith("~"):
        message = f"uid {os.getuid()} has no home folder in which to keep orch's state"
        raise InputError.of("no-home", message, "Export ORCH_HOME or HOME.")
    return Path(state, "orch").absolute()


class DeploymentStore:
    """Owns every file name under the home folder."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._held: set[str] = set()

    def lock(
        self, key: str, purpose: str, *, is_optional: bool = False
    ) -> AbstractContextManager[None]:
        """The lock that is held while processes are started or stopped."""
        return self._locked(f"{safe_file_name(key)}.change", purpose, is_optional)

    def load_lock(self, key: str, purpose: str) -> AbstractContextManager[None]:
        """The lock that is held during a sweep, which a second one or a restart would spoil."""
        return self._locked(f"{safe_file_name(key)}.load", purpose, is_optional=False)

    @contextmanager
    def _locked(self, file: str, purpose: str, is_optional: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if file not in self._held:  # an operation may take a lock that it already has
                path = self.home / "locks" / file
                stack.enter_context(hold_lock(path, purpose, is_optional=is_optional))
                self._held.add(file)
                stack.callback(self._held.remove, file)
            yield

    def is_taken_down(self, record: DeploymentRecord) -> bool:
        """Whether another command has stopped this deployment, or is stopping it now."""
        if lock_purpose(self.home / "locks" / f"{safe_file_name(record.key)}.change") == "down":
            return True
        return not (current := self.get(record.key)) or current.id != record.id

    def logs(self, key: str) -> Path:
        """Where the logs of the last deployment with this key are kept once it is down."""
        return self.home / "logs" / safe_file_name(key)

    @contextmanager
    def owing_logs(self, key: str, folder: Path) -> Iterator[None]:
        """Notes where a sweep's logs belong, while it could be killed before it saves them."""
        write_file(note := self._note(key), os.fsencode(folder.absolute()), mode=0o600)
        try:
            yield
        finally:
            note.unlink(missing_ok=True)

    def owed_logs(self, key: str) -> Path | None:
        note = self._note(key)
        return Path(os.fsdecode(note.read_bytes())) if note.exists() else None

    def _note(self, key: str) -> Path:
        return self.path(key).with_suffix(".sweep")

    def save(self, record: DeploymentRecord, footprint: Footprint) -> None:
        """Writes two copies, because without a record nothing can find the processes."""
        document = encode_document(vars(record) | {"footprint": footprint})
        with translate_write_errors(
            folder := self.home / "deployments"
        ):  # private, as env blocks hold tokens
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in reversed(_copies(self.path(record.key))):
            write_file(path, document, mode=0o600)

    def remove(self, key: str) -> None:
        for path in (*_copies(self.path(key)), self._note(key)):
            with translate_write_errors(path):
                path.unlink(missing_ok=True)

    def path(self, key: str) -> Path:
        return self.home / "deployments" / f"{safe_file_name(key)}.json"

    def paths(self) -> list[Path]:
        """The path of every record, even if only its spare copy is left."""
        copies = (self.home / "deployments").glob("[!.]*")
        return sorted({p.with_suffix(".json") for p in copies if p.suffix in (".json", ".spare")})

    def get(self, key: str) -> DeploymentRecord | None:
        return read_record(self.path(key))


def read_record(path: Path) -> DeploymentRecord | None:
    record = _read_either_copy(path, DeploymentRecord)
    return record and replace(record, plan=upgrade_plan(record.plan))


def read_footprint(path: Path) -> Footprint | None:
    """Gives None if there is no record, or if it is from a release that stored no footprint."""
    stored = _read_either_copy(path, _WithFootprint)
    return stored.footprint if stored else None


def _copies(path: Path) -> list[Path]:
    return [path, path.with_suffix(".spare")]


def _read_either_copy(path: Path, kind: type[T]) -> T | None:
    remedy = (
        "Try `orch down`. Failing that, stop its servers by hand (docs/running.md says how to find "
        "them), and remove it with its .spare copy."
    )
    damage = []
    for copy in _copies(path):
        try:
            return read_document(copy, kind, remedy)
        except DamagedFileError as error:
            damage += [error] if os.path.exists(copy) else []
    if damage:
        raise damage[0]
    return None
