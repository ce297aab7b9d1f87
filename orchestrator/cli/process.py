"""Sets up orch's own process: its signals, its standard streams and the arguments that ps shows."""

import contextlib
import io
import os
import signal
import sys
from typing import Any, TextIO

from rich.control import Control

from orchestrator.cli.terminal.output import err
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.secrets.marks import Marker


def handle_signals() -> None:
    """Make `kill` and a closed terminal raise KeyboardInterrupt, just as Ctrl-C does."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if err.is_interactive:
        signal.signal(signal.SIGTSTP, _suspend)


def _suspend(*_: object) -> None:
    """Handle Ctrl-Z: show the cursor, which a live display may have hidden, and then suspend."""
    with contextlib.suppress(OSError):
        os.write(2, str(Control.show_cursor(True)).encode())
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, _suspend)


def hide_own_arguments() -> None:
    """Replace each credential in this process's command line with asterisks.

    `ps` shows the command line to every user of the machine.
    """
    marker = Marker()
    marker.in_words([word.removeprefix("--set=").removeprefix("--vary=") for word in sys.argv])
    if not marker.credentials:
        return
    line = " ".join(sys.argv)
    for secret in sorted(marker.credentials, key=len, reverse=True):
        line = line.replace(secret, "***")
    # Without this, setproctitle would also overwrite the process's environment in /proc.
    os.environ["SPT_NOENV"] = "1"
    from setproctitle import setproctitle

    setproctitle(line.encode(errors="replace").decode())


def guard_streams() -> None:
    """Make a failed write to stdout raise RunError, and make a failed write to stderr do nothing.

    Output that stdout refuses is a lost result, but a closed terminal must never stop a teardown.
    """
    sys.stdout = _reopen(sys.stdout, _StdoutFile)
    sys.stderr = _reopen(sys.stderr, _StderrFile)


def _reopen(stream: TextIO, file_class: type[io.FileIO]) -> TextIO:
    file = io.BufferedWriter(file_class(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)


class _StderrFile(io.FileIO):
    """A file that silently drops whatever it cannot write."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


class _StdoutFile(io.FileIO):
    """A file that raises RunError for its first failed write, and drops all writes after that."""

    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._has_failed else super().write(data)
        except BrokenPipeError:
            raise  # A reader such as `head` has seen enough, and Typer then exits quietly.
        except OSError as error:
            self._has_failed = True
            message = f"cannot write the output: {error.strerror}"
            raise RunError.of("cannot-write", message, "Redirect it to another file.") from None
