"""Runs a sweep: the one path from a request to stored points. It reads from top to bottom."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Protocol

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.checks import check_sweep, sweep_warnings
from orchestrator.bench.load.generator import LoadGenerator, LoadLostError
from orchestrator.bench.point import measure_point
from orchestrator.bench.record import record_run
from orchestrator.bench.server import Server, require_serving, watch_deployment
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.deploy.lifecycle import file_failure, repair
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.teardown import saving_logs
from orchestrator.deploy.telemetry.profiler import Profiler
from orchestrator.deploy.watching.watcher import observe_all
from orchestrator.progress.events import PointMeasured
from orchestrator.progress.reporter import Reporter
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results import Point
from orchestrator.results.schema.point import Slot
from orchestrator.results.search import missing_slots
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.schema.sweep import Canary, Sweep


class PointChooser(Protocol):
    """Decides which point a sweep measures next, such as the next step of a search."""

    def next_slot(self) -> Slot | None:
        """Return the concurrency, request rate and repeat to measure next, or None to finish."""

    def measured(self, point: Point) -> None:
        """Take note of a point that has just been stored. The point may be invalid."""


def run_sweep(
    subject: LiveDeployment | Server,
    sweep: Sweep,
    folder: RunFolder,
    reporter: Reporter,
    *,
    chooser: PointChooser | None = None,
    profiler: Profiler | None = None,
) -> None:
    """Check a sweep, measure its points, and store each point in the folder as it completes.

    `subject` is a running deployment of ours, or a server that somebody else started. If a
    deployment loses a worker, the worker is restarted and the sweep goes on, up to
    `sweep.retries` times.

    By default the points are those of the sweep that the folder still lacks. A `chooser` picks
    them instead. With a `profiler`, the traffic ends once the profiler has its traces, and the
    point is stored as invalid.
    """
    vocabulary = check_sweep(subject, sweep, folder)
    with _reserve(subject, sweep, folder, "profile" if profiler else "sweep"):
        record_run(subject, sweep, folder, is_profile=bool(profiler))
        reporter.report(sweep_warnings(sweep))
        too_high: set[int] = set()
        for retry in range(1, sweep.retries + 2):
            points = chooser or MissingPoints(sweep, folder, skipped=too_high)
            with _open_server(subject, folder) as server:
                server.profiler = profiler
                stopped_at = _measure_points(server, sweep, points, vocabulary, folder, reporter)
                if profiler and server.losses():
                    raise RunError(*server.diagnose())
                if profiler or isinstance(subject, Server):
                    return
                needs_restart = _report_failure(subject, server, folder)
            if not needs_restart or retry > sweep.retries:
                return
            if stopped_at and sweep.find:
                # In a search, a crash is an answer: that concurrency is too high.
                too_high.add(stopped_at.concurrency)
            reporter.say(f"Retry {retry} of {sweep.retries}")
            folder.begin_new_logs()
            repair(subject, folder.logs)


def missing_points(sweep: Sweep, folder: RunFolder) -> list[Slot]:
    """Return the points of the sweep that the folder lacks, or holds only as invalid."""
    return missing_slots(sweep, folder.read_points())


class MissingPoints:
    """The default PointChooser. It tries, once each, the points that a run folder still lacks."""

    def __init__(self, sweep: Sweep, folder: RunFolder, skipped: Collection[int] = ()) -> None:
        """Start from the folder's points, and never choose a concurrency that is in `skipped`."""
        self._sweep = sweep
        self._skipped = skipped
        self._stored = {point.slot: point for point in folder.read_points()}
        self._tried: set[Slot] = set()

    def next_slot(self) -> Slot | None:
        for slot in missing_slots(self._sweep, list(self._stored.values())):
            if slot not in self._tried and slot.concurrency not in self._skipped:
                self._tried.add(slot)
                return slot
        return None

    def measured(self, point: Point) -> None:
        self._stored[point.slot] = point


@contextlib.contextmanager
def _reserve(
    subject: LiveDeployment | Server, sweep: Sweep, folder: RunFolder, purpose: str
) -> Iterator[None]:
    """Keep other benchmarks off a deployment of ours, and make sure that it is serving.

    A worker that has already died is an error, unless the sweep's retries allow a restart.
    """
    if isinstance(subject, Server):
        yield
        return
    with subject.store.load_lock(subject.record.key, purpose):
        if not (sweep.retries and subject.record.ready):
            require_serving(subject)
        elif any(
            observation.state == "exited"
            for observation in observe_all(subject.record, subject.fleet).values()
        ):
            repair(subject, folder.logs)
        yield


@contextlib.contextmanager
def _open_server(subject: LiveDeployment | Server, folder: RunFolder) -> Iterator[Server]:
    """Yield the server to measure. A deployment is watched meanwhile, and its logs are saved."""
    if isinstance(subject, Server):
        yield subject
        return
    with saving_logs(subject, folder.logs), watch_deployment(subject) as server:
        yield server


def _report_failure(live: LiveDeployment, server: Server, folder: RunFolder) -> bool:
    """Report and store the diagnosis of lost workers or failed requests, if there were any.

    Return whether a worker was lost that a restart could bring back.
    """
    has_lost_worker = bool(server.losses())
    if has_lost_worker and live.store.is_taken_down(live.record):
        live.reporter.say(f"{live.record.name} was taken down by `orch down`")
        return False
    has_failed_requests = any(
        point.failed and point.verdict == "invalid" for point in folder.read_points()
    )
    diagnosis = server.diagnose() if has_lost_worker or has_failed_requests else []
    if diagnosis:
        live.reporter.report(diagnosis)
        file_failure(live.plan, diagnosis, folder.logs)
    return has_lost_worker


def _measure_points(
    server: Server,
    sweep: Sweep,
    chooser: PointChooser,
    vocabulary: Vocabulary,
    folder: RunFolder,
    reporter: Reporter,
) -> Slot | None:
    """Measure the points that the chooser asks for, until it has no more or one stops the sweep.

    Return the slot of the point that stopped the sweep, or None if the chooser finished.
    """
    load_host = sweep.client_host or server.nearest_host
    if load_host and not sweep.client_host:
        reporter.say(f"This machine cannot reach {server.url}, so {load_host} makes the load")
    is_first = True
    has_reconnected = False
    with reporter.steps() as show:
        slot = chooser.next_slot()
        while slot:
            settings = _settings_for_point(sweep, slot, is_simulated=server.simulated)
            try:
                with (
                    LoadGenerator(lambda: server.start_load_process(load_host)) as generator,
                    TaskGroup() as tasks,
                ):
                    attempt = Attempt(
                        server, settings, vocabulary, folder, slot, is_first, generator, tasks, show
                    )
                    point, documents = measure_point(attempt)
                    folder.write_point(point, documents)
            except LoadLostError:
                if has_reconnected or not load_host:
                    raise
                reporter.say("The load's node dropped its connection: measuring again")
                has_reconnected = True
                continue
            is_first = has_reconnected = False
            reporter.emit(PointMeasured(point))
            chooser.measured(point)
            if attempt.reasons_to_stop:
                reporter.say(f"Stopped: {attempt.reasons_to_stop[0].text}")
                return slot
            slot = chooser.next_slot()
    return None


def _settings_for_point(sweep: Sweep, slot: Slot, *, is_simulated: bool) -> Sweep:
    """Return the sweep's settings, with the request rate and the concurrency of one point."""
    changes: dict[str, object] = {
        "request_rate": slot.rate or sweep.request_rate,
        # A search may go above the sweep's own list, which decides how much of a dataset is read.
        "concurrency": [*sweep.concurrency, slot.concurrency],
    }
    if is_simulated:
        # A simulated engine can answer only the canary's default questions.
        changes["canary"] = Canary(enabled=sweep.canary.enabled)
    return sweep.model_copy(update=changes)
