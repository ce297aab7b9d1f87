"""Ctrl-C, a closed terminal and `kill` all stop a command in the same orderly way."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.cli.output import say

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def stop_like_ctrl_c() -> None:
    for number in _STOPPING:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    notice = "Still taking it down, which takes a few seconds."
    earlier = {number: signal.signal(number, lambda *_: say(notice)) for number in _STOPPING}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
