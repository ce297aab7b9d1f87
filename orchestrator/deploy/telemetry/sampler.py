"""Samples each source in a thread of its own, so that a slow or broken one delays no other."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Sequence

from orchestrator.deploy.fleet.http import HttpError
from orchestrator.deploy.telemetry.sources import Source
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results.store.series import Row, Table
from orchestrator.spec.diagnostics import RunError

# Serving its metrics costs an engine time, so the pause between two samples grows as a measurement
# goes on. It is this share of the time so far, between the shortest and the usual pause.
SHARE_OF_THE_TIME = 0.1
SHORTEST_SECONDS = 0.25
USUAL_SECONDS = 5
# The pause is also at least so many times the engine's quickest answer, which is what one sample
# costs it, but never more than the longest pause.
LEAST_REST = 80
LONGEST_SECONDS = 15
# The first samples use a smaller factor, because even a short measurement needs a few.
FIRST_SAMPLES = 8
FIRST_REST = 4
CATCH_UP_SECONDS = 1

Sink = Callable[[Table, list[Row]], None]


class _Poll:
    """The state of the thread that keeps reading one metrics page, or one host's GPUs or NICs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.wake = threading.Event()  # Setting this ends the pause between two samples.
        self.asked_at = -math.inf  # when the latest sample began
        self.last_finished_began_at = -math.inf  # when the latest finished sample began
        self.has_answered = False  # whether the source has ever given a value
        self.quickest = math.inf  # the seconds that the quickest sample took
        self.count = 0
        self.problem = "it did not answer"  # why the latest sample gave no value, or ""

    @property
    def is_responsive(self) -> bool:
        """Whether the polled server or host has given values, and no sample is overdue."""
        is_sampling = self.asked_at > self.last_finished_began_at
        is_late = is_sampling and time.monotonic() - self.asked_at > CATCH_UP_SECONDS
        return self.has_answered and not is_late


class Sampler:
    """Polls metrics pages, GPUs and NICs in the background, and passes timestamped rows to `sink`.

    `every` is the seconds between samples of a source that has no interval of its own. By default
    that pause adapts to how long sampling has gone on, and to what a sample costs the server.
    """

    def __init__(self, sources: Sequence[Source], sink: Sink, every: float | None = None) -> None:
        self._polls = [_Poll(source) for source in sources]
        self._sink = sink
        self._every = every
        self._began = time.monotonic()
        self._is_stopped = False
        self._sample_finished = threading.Condition()

    def start(self, tasks: TaskGroup) -> None:
        for poll in self._polls:
            tasks.start(self._run, poll, tasks.stopped)

    def begin_anew(self) -> None:
        """Poll all metrics and sensors now, and then as often as at a measurement's start."""
        self._began = time.monotonic()
        for poll in self._polls:
            # An engine's first requests make its page longer, so earlier timings are void.
            poll.quickest = math.inf
            poll.count = 0
            poll.wake.set()

    def catch_up(self) -> None:
        """Poll the servers and hosts that have been answering, and wait up to a second for them."""
        now = time.monotonic()
        polls = [poll for poll in self._polls if poll.is_responsive]
        for poll in polls:
            poll.wake.set()
        with self._sample_finished:
            self._sample_finished.wait_for(
                lambda: all(poll.last_finished_began_at >= now for poll in polls), CATCH_UP_SECONDS
            )

    def stop(self) -> None:
        """Stop sampling. The sink gets no rows after this has returned."""
        with self._sample_finished:
            self._is_stopped = True
        for poll in self._polls:
            poll.wake.set()

    @property
    def silent(self) -> dict[Source, str]:
        """The metrics pages and sensors that have never given a value, each with the reason."""
        return {poll.source: poll.problem for poll in self._polls if not poll.has_answered}

    @property
    def problems(self) -> dict[Source, str]:
        """The servers whose latest sample gave no value, each with the reason."""
        return {
            poll.source: poll.problem for poll in self._polls if poll.problem and poll.source.role
        }

    def _run(self, poll: _Poll, ended: threading.Event) -> None:
        has_reported_a_bug = False
        while not (self._is_stopped or ended.is_set()):
            poll.wake.clear()
            poll.asked_at = time.monotonic()
            try:
                self._sample(poll)
            except (RunError, HttpError, OSError, ValueError) as error:
                poll.problem = _root_cause(error)
            except Exception as error:  # A bug in the sampling must not cost the measurement.
                poll.problem = _root_cause(error)
                if not has_reported_a_bug:
                    logging.getLogger(__name__).exception("A bug in sampling %s", poll.source.name)
                    has_reported_a_bug = True
            with self._sample_finished:
                poll.last_finished_began_at = poll.asked_at
                self._sample_finished.notify()
            poll.wake.wait(max(self._next_pause(poll), 0))

    def _sample(self, poll: _Poll) -> None:
        reading = poll.source.read()
        timestamp = {"time": round(time.time(), 3)}
        poll.problem = "" if any(reading.values()) else "it reports no metric that orch reads"
        with self._sample_finished:
            for table, rows in reading.items():
                if rows and not self._is_stopped:
                    self._sink(table, [timestamp | row for row in rows])
                    poll.has_answered = True

    def _next_pause(self, poll: _Poll) -> float:
        now = time.monotonic()
        if poll.source.every:
            return poll.asked_at + poll.source.every - now
        poll.quickest = min(poll.quickest, now - poll.asked_at)
        poll.count += 1
        factor = FIRST_REST if poll.count < FIRST_SAMPLES else LEAST_REST
        return self._every or pause_after(now - self._began, factor * poll.quickest)


def pause_after(seconds: float, rest: float) -> float:
    """Return the pause before the next sample, `seconds` into a measurement.

    `rest` is the shortest pause that keeps the cost of sampling low for the server.
    """
    by_duration = min(max(SHARE_OF_THE_TIME * seconds, SHORTEST_SECONDS), USUAL_SECONDS)
    return min(max(by_duration, rest), LONGEST_SECONDS)


def _root_cause(error: BaseException) -> str:
    """Return one short line about the innermost of a chain of exceptions, without a host's name."""
    inner: BaseException | None = error
    while inner is not None:
        error, inner = inner, inner.__cause__ or inner.__context__
    text = getattr(error, "strerror", None) or str(error) or repr(error)
    return re.sub(r"^\S+: (\[Errno \d+\] )?", "", text.splitlines()[0])[:120]
