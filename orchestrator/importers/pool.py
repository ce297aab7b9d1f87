"""Spreads the work on a large folder of files over the machine's cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")

_MIN_ITEMS_PER_PROCESS = 32  # With fewer items, starting a process costs more than it saves.
_MAX_PROCESSES = 8  # The machine may be a login node that other people share.


def in_processes(function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """Return `function(item)` for each item, in order. Many items are spread over processes."""
    count = min(len(items) // _MIN_ITEMS_PER_PROCESS, os.cpu_count() or 1, _MAX_PROCESSES)
    if count < 2:
        return list(map(function, items))
    with multiprocessing.get_context("fork").Pool(count, _leave_signals_to_the_parent) as pool:
        return pool.map(function, items, chunksize=8)


def _leave_signals_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
