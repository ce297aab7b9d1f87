"""The controller's side of the load generator."""

import multiprocessing
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import Self

import msgspec

from orchestrator.bench.messages import Abort, Batch, Progress, Report
from orchestrator.diagnostics import RunError

_SPARE_FILES = 64


class LoadGenerator:
    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the controller.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "orchestrator.bench.load_process",
                    str(theirs.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def run(self, batch: Batch, carry_on: Callable[[int], bool]) -> Report:
        """`carry_on` gets the count of finished requests a few times a second. False aborts."""
        try:
            self._pipe.send_bytes(msgspec.msgpack.encode(batch))
            aborted = False
            while True:
                message = msgspec.msgpack.decode(self._pipe.recv_bytes(), type=Progress | Report)
                if isinstance(message, Report):
                    return message
                if not aborted and (aborted := not carry_on(message.finished)):
                    self._pipe.send_bytes(msgspec.msgpack.encode(Abort()))
        except (EOFError, OSError):
            died = f"the load generator died with exit status {self._process.wait()}"
            remedy = "Check this machine's free memory."
            raise RunError.of("load-generator", died, remedy) from None


def raise_file_limit(concurrency: int) -> None:
    """Each stream needs a socket, and the usual limit of 1024 would fail them as if at random."""
    needed, (_, hard) = concurrency + _SPARE_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise RunError.of(
            "file-limit",
            f"concurrency {concurrency} needs {needed} open files, and the hard limit is {hard}",
            "Have it raised (nofile in /etc/security/limits.conf), or lower --conc.",
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
