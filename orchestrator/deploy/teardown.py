"""Stops processes, keeps their logs, and drops a record only once its hosts are clean."""

import functools
import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.live import Controller, LiveDeployment
from orchestrator.deploy.records import Footprint, ProcessHandle
from orchestrator.deploy.store import footprint_of
from orchestrator.deploy.watching.watcher import observation_from
from orchestrator.results.store.files import CannotWriteError, write_file
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan.secrets import mask_stream

GRACE_SECONDS = 10  # SGLang looks for SIGTERM every 5
IDLE_GRACE_SECONDS = 1  # for when there are no requests to drain
STOP_SECONDS = 300
KEPT_LOG_BYTES = 16 << 20
PIECE_BYTES = 1 << 18  # a log is copied in pieces of this size, to bound memory


@dataclass
class Stopped:
    logs: Path
    unsaved: list[Diagnostic] = field(default_factory=list)  # for each log that is not in `logs`
    deaths: list[Diagnostic] = field(default_factory=list)  # for each process that had died

    @property
    def about_logs(self) -> str:
        return "some logs could not be saved" if self.unsaved else f"logs are in {self.logs}"


def stop(
    footprint: Footprint, fleet: Fleet, names: Collection[str], logs: Path, grace: float
) -> Stopped:
    """Stops the processes with these names. Raises RunError if a host is not known to be clean."""
    processes, stopped = [p for p in footprint.processes if p.name in names], Stopped(logs)
    began = time.monotonic()

    def clear(chosen: Sequence[ProcessHandle], node: Node) -> None:
        own = {process.id: process for process in chosen if process.host == node.host}
        containers = {key: process.container for key, process in own.items()}
        for key, row in node.call("stop", STOP_SECONDS, containers=containers, grace=grace).items():
            seen = observation_from(row, footprint.secrets)
            if own[key].has_peers and (seen.ended_at or 0) > began:
                continue  # it followed a rank that this call has stopped on another host
            message = f"{own[key].name} on {node.host} {seen.ending}, before it was taken down"
            stopped.deaths.append(Diagnostic("warning", "process-exited", message))
        stopped.unsaved += _move_logs(footprint, node, list(own.values()), logs)

    def clear_all(chosen: Sequence[ProcessHandle]) -> None:
        fleet.each(functools.partial(clear, chosen), {process.host for process in chosen})

    try:
        clear_all([process for process in processes if not process.is_service])
    finally:  # Services go last, or their clients would wait for them or die of it.
        clear_all([process for process in processes if process.is_service])
    return stopped


def take_down(
    controller: Controller,
    footprint: Footprint,
    logs: Path,
    grace: float = GRACE_SECONDS,
    *,
    forget: bool = False,
) -> Stopped:
    """If a host is not known to be clean, this raises RunError and keeps the record."""
    with controller.connect(footprint.cluster, footprint.hosts) as fleet:
        try:
            if fleet.transport.has_ended():
                return close_ended(controller, footprint, logs)
            stopped = stop(footprint, fleet, {p.name for p in footprint.processes}, logs, grace)
        except RunError as error:
            if fleet.transport.has_ended():
                return close_ended(controller, footprint, logs)
            if not forget:
                message = f"{footprint.name} is still on record"
                remedy = (
                    "Run `orch down` again later. If those hosts are gone for good, add --forget."
                )
                kept = Diagnostic("note", "record-kept", message, remedy)
                raise RunError(*error.diagnostics, kept) from None
            stopped = Stopped(logs, _as_warnings(error))
    try:
        controller.store.remove(footprint.key)
    except CannotWriteError as error:
        message = f"{footprint.name} is stopped, but is still on record"
        kept = Diagnostic("note", "record-kept", message, "Mend that, and run `orch down` again.")
        raise RunError(*stopped.unsaved, *error.diagnostics, kept) from None
    return stopped


def close_ended(controller: Controller, footprint: Footprint, logs: Path) -> Stopped:
    """Drops the record of a SLURM job that has ended, and saves any logs on a shared disk."""
    unsaved, owed = [], controller.store.owed_logs(footprint.key)
    with _shared_disk(controller, footprint) as fleet:
        try:
            if owed and owed.parent.is_dir():  # The user may have moved or removed the run.
                unsaved += _copy_logs(footprint, fleet["localhost"], footprint.processes, owed)
            unsaved += _move_logs(footprint, fleet["localhost"], footprint.processes, logs)
        except RunError as error:
            unsaved += _as_warnings(error)
    controller.store.remove(footprint.key)
    return Stopped(logs, unsaved)


def _shared_disk(controller: Controller, footprint: Footprint) -> Fleet:
    here = footprint.cluster.model_copy(update={"transport": "local", "agent_python": None})
    return controller.connect(here, ["localhost"])


@contextmanager
def saving_logs(live: LiveDeployment, logs: Path) -> Iterator[None]:
    """Saves the logs however the block ends.

    SLURM kills all that is left of a job once its script has died, as a plain shell does on
    `scancel`. The command that finds the job ended then saves them.
    """
    is_in_a_job = live.record.cluster.slurm_job
    with live.store.owing_logs(live.record.key, logs) if is_in_a_job else nullcontext():
        try:
            yield
        finally:
            live.reporter.report(save_logs(live, logs))


def save_logs(live: LiveDeployment, logs: Path) -> list[Diagnostic]:
    """Copies the logs of processes that may go on. One that cannot be saved is only a warning."""
    footprint = footprint_of(live.record)
    # A job that is cancelled ends its steps at once and starts no more, but its logs remain.
    if is_in_a_job := bool(footprint.cluster.slurm_job):
        with _shared_disk(live.controller, footprint) as fleet:
            _copy_logs(footprint, fleet["localhost"], footprint.processes, logs)

    def save(node: Node) -> list[Diagnostic]:
        own = [process for process in footprint.processes if process.host == node.host]
        is_saved = is_in_a_job and all((logs / f"{x.name}.log").exists() for x in own)
        warnings = _copy_logs(footprint, node, own, logs)
        return [] if is_saved else warnings

    return [warning for warnings in live.fleet.each(save).values() for warning in warnings]


def _copy_logs(
    footprint: Footprint, node: Node, processes: Sequence[ProcessHandle], logs: Path
) -> list[Diagnostic]:
    try:
        return [found for p in processes if (found := _save_log(footprint, node, p, logs))]
    except RunError as error:
        return _as_warnings(error)


def _move_logs(
    footprint: Footprint, node: Node, processes: Sequence[ProcessHandle], logs: Path
) -> list[Diagnostic]:
    """Removes each process's folder from the node, unless that has the only copy of its log."""
    warnings = {process.id: _save_log(footprint, node, process, logs) for process in processes}
    saved = {p.id: p.container for p in processes if not warnings[p.id]}
    node.call("forget", STOP_SECONDS, containers=saved)
    return list(filter(None, warnings.values()))


def _save_log(
    footprint: Footprint, node: Node, process: ProcessHandle, logs: Path
) -> Diagnostic | None:
    first = node.read_log(process.id, -KEPT_LOG_BYTES, PIECE_BYTES)

    def pieces() -> Iterator[bytes]:
        part = first
        yield part.data
        while len(part.data) == PIECE_BYTES:
            part = node.read_log(process.id, part.end, PIECE_BYTES)
            yield part.data

    kept = itertools.islice(pieces(), 2 * KEPT_LOG_BYTES // PIECE_BYTES)  # it may still be growing
    try:
        if first.data:
            write_file(logs / f"{process.name}.log", mask_stream(kept, footprint.secrets))
    except CannotWriteError as error:
        remedy = f"It is still on {process.host}, as {first.path}"
        return replace(error.diagnostics[0], level="warning", remedy=remedy)
    return None


def _as_warnings(error: RunError) -> list[Diagnostic]:
    return [replace(found, level="warning") for found in error.diagnostics]
