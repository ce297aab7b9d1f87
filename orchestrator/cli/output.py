"""Results go to stdout; progress and diagnostics go to stderr. Users' text is never markup."""

import contextlib
import io
import sys
import textwrap
import time
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from orchestrator.spec.diagnostics import Diagnostic, RunError

STATE_STYLES = {
    "ready": "green",
    "healthy": "green",
    "unhealthy": "red",
    "exited": "red",
    "unreachable": "red",
}
_LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_BEGAN = time.monotonic()

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


class _OutputFile(io.FileIO):
    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._has_failed else super().write(data)
        except BrokenPipeError:
            raise  # the reader has seen enough, which Typer takes quietly
        except OSError as error:
            self._has_failed = True
            message = f"cannot write the output: {error.strerror}"
            raise RunError.of("cannot-write", message, "Send it somewhere else.") from None


def guard_streams() -> None:
    """A closed terminal must never stop a teardown, so what stderr refuses is dropped.

    What stdout refuses is a result that was lost, which is an error.
    """

    def guarded(stream: TextIO, kind: type[io.FileIO]) -> TextIO:
        file = io.BufferedWriter(kind(stream.fileno(), "w", closefd=False))
        return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)

    sys.stdout, sys.stderr = guarded(sys.stdout, _OutputFile), guarded(sys.stderr, _LossyFile)


def say(message: str | Text) -> None:
    err.print(wrapped(message, err) if isinstance(message, str) else message)


def wrapped(text: str, console: Console = out) -> Text:
    """Breaks the text between words on a terminal. A path stays whole, so it can be copied."""
    if not console.is_terminal:
        return Text(text)
    return Text("\n".join(_filled(line, console.width) for line in text.split("\n")))


def _filled(line: str, width: int) -> str:
    hanging = " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.fill(
        line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    )


def labelled(label: str, style: str, sentence: str, console: Console = out) -> Text:
    text = wrapped(f"{label}: {sentence}", console)
    text.stylize(style, 0, len(label) + 1)
    return text


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for found in diagnostics:
        first, *rest = str(found).split("\n")
        # A rule's code is what a reader waives it by, or asks `orch explain` about.
        code = f" [{found.code}]" if found.source else ""
        head = labelled(found.level, _LEVEL_STYLES[found.level], first + code, err)
        head.highlight_words([f"[{found.code}]"], "dim")
        # A line that is no sentence is a command to copy, or is quoted from a log.
        lines = (wrapped(line, err) if line.endswith((".", "?")) else Text(line) for line in rest)
        say(Text("\n").join([head, *lines]))


def print_json(document: Mapping[str, Any]) -> None:
    from orchestrator.results.store.files import encode_document

    if "diagnostics" in document:
        document = {**document, "diagnostics": list(map(_as_json, document["diagnostics"]))}
    sys.stdout.buffer.write(encode_document(document))
    sys.stdout.flush()


def _as_json(diagnostic: Diagnostic) -> dict[str, Any]:
    where = vars(diagnostic.origin) if diagnostic.origin else {}
    # The message stands alone, with the place and the remedy in it.
    head = {"level": diagnostic.level, "code": diagnostic.code, "message": str(diagnostic)}
    return head | {
        "remedy": diagnostic.remedy,
        "source": diagnostic.source,
        "file": None,
        "line": None,
        "key": "",
        **where,
    }


def rate_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def elapsed() -> str:
    """The time since the command began, which is the one clock that all progress shows."""
    return clock(time.monotonic() - _BEGAN)


def clock(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(max(int(seconds), 0), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )
