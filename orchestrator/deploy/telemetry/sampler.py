"""Reads each source in a thread of its own, so that one that is slow or broken holds nothing up."""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence

from orchestrator.deploy.telemetry.sources import Source
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results.store.series import Row, Table

# Metrics cost the engine, so they are read often only while the samples are few.
SHORTEST_SECONDS, USUAL_SECONDS, SHARE_OF_THE_TIME = 0.25, 5, 0.1
# An engine also gets to rest for so many times its quickest answer, which is what one costs it.
LEAST_REST, LONGEST_SECONDS = 80, 15
FIRST_SAMPLES, FIRST_REST = 8, 4  # Even a short point needs a few.
CATCH_UP_SECONDS = 1

Sink = Callable[[Table, list[Row]], None]


class _Poll:
    def __init__(self, source: Source) -> None:
        self.source, self.wake = source, threading.Event()
        self.asked_at = self.answered_for = float("-inf")  # Both are times of asking.
        self.has_answered, self.quickest, self.count = False, math.inf, 0
        self.problem = "it did not answer"

    @property
    def is_lively(self) -> bool:
        is_late = self.asked_at > self.answered_for and (
            time.monotonic() - self.asked_at > CATCH_UP_SECONDS
        )
        return self.has_answered and not is_late


class Sampler:
    def __init__(self, sources: Sequence[Source], sink: Sink, every: float | None = None) -> None:
        self._polls, self._sink, self._every = list(map(_Poll, sources)), sink, every
        self._began, self._is_stopped = time.monotonic(), False
        self._answered = threading.Condition()

    def start(self, tasks: TaskGroup) -> None:
        for poll in self._polls:
            tasks.start(self._run, poll, tasks.stopped)

    def begin_anew(self) -> None:
        self._began = time.monotonic()
        for poll in self._polls:
            poll.quickest, poll.count = (
                math.inf,
                0,
            )  # A page grows with the engine's first requests.
            poll.wake.set()

    def catch_up(self) -> None:
        """Takes a sample now, of the sources that are answering."""
        now, lively = time.monotonic(), [poll for poll in self._polls if poll.is_lively]
        for poll in lively:
            poll.wake.set()
        with self._answered:
            self._answered.wait_for(
                lambda: all(poll.answered_for >= now for poll in lively), CATCH_UP_SECONDS
            )

    def stop(self) -> None:
        with self._answered:
            self._is_stopped = True
        for poll in self._polls:
            poll.wake.set()

    @property
    def silent(self) -> dict[Source, str]:
        """Gives why each source that has given no figure has not."""
        return {poll.source: poll.problem for poll in self._polls if not poll.has_answered}

    @property
    def problems(self) -> dict[Source, str]:
        """Gives why each source of metrics gave no figure when it was last asked."""
        return {p.source: p.problem for p in self._polls if p.problem and p.source.role}

    def _run(self, poll: _Poll, ended: threading.Event) -> None:
        while not (self._is_stopped or ended.is_set()):
            poll.wake.clear()
            poll.asked_at = time.monotonic()
            try:
                self._sample(poll)
            except Exception as error:  # Whatever a source or the disk does, the point goes on.
                poll.problem = _in_brief(error)
            with self._answered:
                poll.answered_for = poll.asked_at
                self._answered.notify()
            poll.wake.wait(max(self._pause(poll), 0))

    def _sample(self, poll: _Poll) -> None:
        reading, now = poll.source.read(), {"time": round(time.time(), 3)}
        poll.problem = "" if any(reading.values()) else "it has none that orch knows yet"
        with self._answered:  # Nothing is written once the sampler has stopped.
            for table, rows in reading.items():
                if rows and not self._is_stopped:
                    self._sink(table, [now | row for row in rows])
                    poll.has_answered = True

    def _pause(self, poll: _Poll) -> float:
        now = time.monotonic()
        if every := poll.source.every:
            return poll.asked_at + every - now
        poll.quickest, poll.count = min(poll.quickest, now - poll.asked_at), poll.count + 1
        rest = (FIRST_REST if poll.count < FIRST_SAMPLES else LEAST_REST) * poll.quickest
        return self._every or pause_after(now - self._began, rest)


def pause_after(seconds: float, rest: float) -> float:
    slowing = min(max(SHARE_OF_THE_TIME * seconds, SHORTEST_SECONDS), USUAL_SECONDS)
    return min(max(slowing, rest), LONGEST_SECONDS)


def _in_brief(error: BaseException) -> str:
    """A library wraps the cause in several errors of its own."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = (getattr(error, "strerror", None) or str(error) or repr(error)).splitlines()[0]
    return re.sub(r"^\S+: (\[Errno \d+\] )?", "", text)[:120]  # The host is known already.
