"""Threads whose failures are never lost, and the token that stops an operation."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Self, TypeVar

from orchestrator.spec.diagnostics import RunError

T = TypeVar("T")
Item = TypeVar("Item")


class Cancelled(KeyboardInterrupt):
    """Raised for a cancelled operation, which then unwinds just as it does after Ctrl-C."""


class CancelToken:
    """Any thread may cancel it. The operation stops when it next reports its progress."""

    def __init__(self, parent: "CancelToken | None" = None, deadline: float | None = None) -> None:
        """It cancels itself once `time.monotonic` has passed the deadline."""
        self._parent, self._deadline, self._is_set = parent, deadline or math.inf, False

    def cancel(self) -> None:
        self._is_set = True

    def raise_if_cancelled(self) -> None:
        if self._is_set or time.monotonic() > self._deadline:
            raise Cancelled
        if self._parent:
            self._parent.raise_if_cancelled()


class TaskGroup:
    """Runs tasks side by side, and raises the first failure from `check` or on leaving.

    Leaving sets `stopped` but does not wait, since a task may be stuck on a dead host.
    """

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._failures: list[BaseException] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.stopped.set()
        if not kind:
            self.check()

    def start(self, action: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(action(*arguments))
            except BaseException as error:
                self._failures.append(error)
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def check(self) -> None:
        if self._failures:
            raise self._failures[0]


def attempt_each(action: Callable[[Item], T], items: Iterable[Item]) -> dict[Item, T | RunError]:
    """Runs the action on all the items at once, and gives each one's result or RunError."""

    def attempt(item: Item) -> T | RunError:
        try:
            return action(item)
        except RunError as error:
            return error

    with TaskGroup() as tasks:
        futures = {item: tasks.start(attempt, item) for item in items}
        return {item: future.result() for item, future in futures.items()}


def for_each(action: Callable[[Item], T], items: Iterable[Item]) -> dict[Item, T]:
    """Runs the action on all the items at once. If any fail, one RunError reports them all."""
    results = attempt_each(action, items)
    if failures := [found for found in results.values() if isinstance(found, RunError)]:
        raise RunError(*dict.fromkeys(d for failure in failures for d in failure.diagnostics))
    return {item: found for item, found in results.items() if not isinstance(found, RunError)}
