"""Runs functions in threads without losing their exceptions, and cancels operations."""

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
    """A flag that any thread can set to cancel an operation.

    The operation stops when it next reports its progress. The token also counts as cancelled once
    its `parent` is cancelled, or once `time.monotonic()` has passed its `deadline`.
    """

    def __init__(self, parent: "CancelToken | None" = None, deadline: float | None = None) -> None:
        self._parent = parent
        self._deadline = deadline or math.inf
        self._is_set = False

    def cancel(self) -> None:
        self._is_set = True

    def raise_if_cancelled(self) -> None:
        if self._is_set or time.monotonic() > self._deadline:
            raise Cancelled
        if self._parent:
            self._parent.raise_if_cancelled()


class TaskGroup:
    """A context manager that runs functions in background threads, and re-raises their errors.

    Leaving the block sets the event `stopped`, and raises the first exception of any task. It
    does not wait for the tasks, because one may be stuck on a dead host.
    """

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._failures: list[BaseException] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self.stopped.set()
        if not exception_type:
            self.check()

    def start(self, action: Callable[..., T], *arguments: object) -> Future[T]:
        """Run `action(*arguments)` in a daemon thread, and return a future for its result."""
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
        """Raise the first exception that any task has raised so far."""
        if self._failures:
            raise self._failures[0]


def attempt_each(action: Callable[[Item], T], items: Iterable[Item]) -> dict[Item, T | RunError]:
    """Run `action` on all items in parallel, and map each item to its result or its RunError."""

    def attempt(item: Item) -> T | RunError:
        try:
            return action(item)
        except RunError as error:
            return error

    with TaskGroup() as tasks:
        futures = {item: tasks.start(attempt, item) for item in items}
        return {item: future.result() for item, future in futures.items()}


def for_each(action: Callable[[Item], T], items: Iterable[Item]) -> dict[Item, T]:
    """Run `action` on all items in parallel, and map each item to its result.

    If the action raises RunError for any items, raise one RunError with all their diagnostics.
    """
    results = attempt_each(action, items)
    errors = [result for result in results.values() if isinstance(result, RunError)]
    if errors:
        diagnostics = [diagnostic for error in errors for diagnostic in error.diagnostics]
        raise RunError(*dict.fromkeys(diagnostics))
    return {item: result for item, result in results.items() if not isinstance(result, RunError)}
