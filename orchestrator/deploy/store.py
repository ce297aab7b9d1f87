"""The files under orch's home folder: each deployment's record, its locks and its saved logs."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from orchestrator.deploy.fleet.launches import container_of, process_id
from orchestrator.deploy.records import DeploymentRecord, Footprint, ProcessHandle
from orchestrator.results.store.files import (
    DamagedFileError,
    encode_document,
    read_document,
    translate_write_errors,
    write_file,
)
from orchestrator.results.store.lock import hold_lock, lock_purpose
from orchestrator.results.store.migrations import upgrade_plan
from orchestrator.spec.diagnostics import InputError, RunError
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.plan.secrets import secrets_of

T = TypeVar("T")


@dataclass(frozen=True)
class _FootprintOnly:
    """A deployment's stored file, of which only the part that is needed to stop it is decoded."""

    footprint: Footprint | None = None


class DeploymentStore:
    """Reads and writes the deployments' files under orch's home folder, by deployment key."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._held_locks: set[Path] = set()

    def get(self, key: str) -> DeploymentRecord | None:
        """Return the record that is stored under this key, or None if there is none."""
        return _read_record(self.path(key))

    def has_record(self, key: str) -> bool:
        """Return whether a record is stored under this key, even one that cannot be read."""
        return any(map(os.path.exists, _copies(self.path(key))))

    def reload(self, record: DeploymentRecord) -> DeploymentRecord | None:
        """Read a deployment's record again, since any command may have changed it.

        Return None if the deployment has been taken down, even if another now has its name.
        """
        stored = self.get(record.key)
        return stored if stored and stored.id == record.id else None

    def require(self, record: DeploymentRecord) -> DeploymentRecord:
        """Read a deployment's record again, or raise InputError if it has been taken down."""
        if stored := self.reload(record):
            return stored
        raise InputError.of("no-deployment", f"{record.name} is not up", "Start it again.")

    def is_taken_down(self, record: DeploymentRecord) -> bool:
        """Return whether another command has stopped this deployment, or is stopping it now."""
        is_stopping = lock_purpose(self._lock_path(record.key, "change")) == "down"
        return is_stopping or not self.reload(record)

    def footprint(self, key: str) -> Footprint | None:
        """Return what is needed to stop the deployment with this key, or None if it is not up."""
        return _read_footprint(self.path(key))

    def footprints(self) -> tuple[list[Footprint], list[RunError]]:
        """Return what is needed to stop each stored deployment, and an error for each bad file."""
        files = (self.home / "deployments").glob("[!.]*")
        paths = {file.with_suffix(".json") for file in files if file.suffix in (".json", ".spare")}
        footprints, errors = [], []
        for path in sorted(paths):
            try:
                if footprint := _read_footprint(path):
                    footprints.append(footprint)
            except RunError as error:
                errors.append(error)
        return footprints, errors

    def lanes_of(self, suite_key: str) -> list[Footprint]:
        """Return what is needed to stop each of one suite's parallel deployments that is up."""
        footprints, _ = self.footprints()
        return [footprint for footprint in footprints if footprint.family == suite_key]

    def save(self, record: DeploymentRecord) -> None:
        """Write a deployment's record, with the summary from which any release can stop it.

        A spare copy is written too, because without a record nothing can find the processes.
        """
        document = encode_document(vars(record) | {"footprint": footprint_of(record)})
        path = self.path(record.key)
        with translate_write_errors(path.parent):
            # The files are private, because the plan's variables may hold tokens.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for copy in reversed(_copies(path)):
            write_file(copy, document, mode=0o600)

    def remove(self, key: str) -> None:
        for path in (*_copies(self.path(key)), self._pending_logs_file(key)):
            with translate_write_errors(path):
                path.unlink(missing_ok=True)

    def path(self, key: str) -> Path:
        """Return the path of the record's file, whether or not the file exists."""
        return self.home / "deployments" / f"{safe_file_name(key)}.json"

    def lock(
        self, key: str, purpose: str, *, is_optional: bool = False
    ) -> AbstractContextManager[None]:
        """Hold the lock that lets one command at a time start or stop a deployment's processes.

        `purpose` is shown to a command that finds the lock taken. With `is_optional`, the caller
        goes on without the lock if the lock's files cannot be written.
        """
        return self._hold(self._lock_path(key, "change"), purpose, is_optional)

    def traffic_lock(self, key: str, purpose: str) -> AbstractContextManager[None]:
        """Hold the lock that keeps other sweeps and restarts away from a measurement."""
        return self._hold(self._lock_path(key, "load"), purpose, is_optional=False)

    def logs(self, key: str) -> Path:
        """Return the folder that keeps a deployment's logs after it has been taken down."""
        return self.home / "logs" / safe_file_name(key)

    @contextmanager
    def expecting_logs(self, key: str, folder: Path) -> Iterator[None]:
        """Record, for the length of the block, that the deployment's logs belong in `folder`.

        If this process is killed meanwhile, a later command can still copy the logs there.
        """
        file = self._pending_logs_file(key)
        write_file(file, os.fsencode(folder.absolute()), mode=0o600)
        try:
            yield
        finally:
            file.unlink(missing_ok=True)

    def folder_expecting_logs(self, key: str) -> Path | None:
        """Return the folder in which a running or killed sweep expects the logs, or None."""
        file = self._pending_logs_file(key)
        return Path(os.fsdecode(file.read_bytes())) if file.exists() else None

    def _pending_logs_file(self, key: str) -> Path:
        return self.path(key).with_suffix(".sweep")

    def _lock_path(self, key: str, kind: str) -> Path:
        return self.home / "locks" / f"{safe_file_name(key)}.{kind}"

    @contextmanager
    def _hold(self, path: Path, purpose: str, is_optional: bool) -> Iterator[None]:
        if path in self._held_locks:  # An operation may take a lock that it already holds.
            yield
            return
        with hold_lock(path, purpose, is_optional=is_optional):
            self._held_locks.add(path)
            try:
                yield
            finally:
                self._held_locks.remove(path)


def footprint_of(record: DeploymentRecord) -> Footprint:
    """Extract from a record what is needed to stop the deployment."""
    plan = record.plan
    with_peers = {rank.name for worker in plan.workers if worker.ranks[1:] for rank in worker.ranks}
    handles = [
        ProcessHandle(
            name=process.name,
            host=process.host,
            id=process_id(record, process),
            container=container_of(record, process),
            has_peers=process.name in with_peers,
            is_service=process.kind == "service",
        )
        for process in plan.processes
    ]
    return Footprint(
        id=record.id,
        name=record.name,
        family=record.suite_key,
        title=record.title,
        cluster=record.cluster.access_only(),
        processes=handles,
        secrets=list(secrets_of(plan)),
    )


def _read_record(path: Path) -> DeploymentRecord | None:
    record = _read_either_copy(path, DeploymentRecord)
    return replace(record, plan=upgrade_plan(record.plan)) if record else None


def _read_footprint(path: Path) -> Footprint | None:
    stored = _read_either_copy(path, _FootprintOnly)
    if stored and stored.footprint:
        return stored.footprint
    record = _read_record(path)  # The first releases stored no footprint.
    return footprint_of(record) if record else None


def _copies(path: Path) -> list[Path]:
    return [path, path.with_suffix(".spare")]


def _read_either_copy(path: Path, kind: type[T]) -> T | None:
    """Decode a record's file or, failing that, its spare copy. Return None if neither exists."""
    remedy = (
        "Try `orch down`. If that fails, stop the deployment's processes by hand (each has "
        "ORCH_PROCESS in its environment), and remove this file and its .spare copy."
    )
    errors = []
    for copy in _copies(path):
        try:
            return read_document(copy, kind, remedy)
        except DamagedFileError as error:
            if os.path.exists(copy):
                errors.append(error)
    if errors:
        raise errors[0]
    return None
