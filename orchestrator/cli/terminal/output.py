"""Prints text and JSON. Results go to stdout, and progress and diagnostics go to stderr."""

import re
import sys
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from orchestrator.spec.diagnostics import Diagnostic

# These are the colours of the states that a server's process can be in.
STATE_STYLES = {
    "ready": "green",
    "healthy": "green",
    "unhealthy": "red",
    "exited": "red",
    "unreachable": "red",
}
_LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_GLUE = "\N{NO-BREAK SPACE}"
_STARTED_AT = time.monotonic()

# Markup is off, because users' text may have square brackets in it.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def say(message: str | Text) -> None:
    """Print a message to stderr, so that it does not mix with the command's result."""
    err.print(wrap(message, err) if isinstance(message, str) else message)


def print_wrapped(text: str, style: str | None = None, console: Console = out) -> None:
    """Print text, broken between words if the console is a terminal. The default is stdout."""
    console.print(wrap(text, console), style=style)


def wrap(text: str, console: Console = out) -> Text:
    """Break text into lines of the terminal's width, or leave it as it is for a file or a pipe.

    A path, or a command in backticks, stays on one line so that it can be copied.
    """
    if not console.is_terminal:
        return Text(text)
    return Text("\n".join(_wrap_line(line, console.width) for line in text.split("\n")))


def _wrap_line(line: str, width: int) -> str:
    indent = " " * (len(line) - len(line.lstrip()) + 2)

    def glue(command: re.Match[str]) -> str:
        fits = len(indent) + len(command[0]) < width
        return command[0].replace(" ", _GLUE) if fits else command[0]

    wrapped = textwrap.fill(
        re.sub("`[^`]+`", glue, line),
        width,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace(_GLUE, " ")


def with_label(label: str, style: str, sentence: str, console: Console = out) -> Text:
    """Return "label: sentence", wrapped for the console, with only the label in the given style."""
    text = wrap(f"{label}: {sentence}", console)
    text.stylize(style, 0, len(label) + 1)
    return text


def print_simulation_warning() -> None:
    print_wrapped("These figures are simulated, and say nothing about real performance.", "yellow")


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    """Print errors, warnings and notes to stderr, each with its level in colour."""
    for diagnostic in diagnostics:
        first_line, *other_lines = str(diagnostic).split("\n")
        if diagnostic.source:  # The user needs a rule's code to waive it, or for `orch explain`.
            first_line += f" [{diagnostic.code}]"
        head = with_label(diagnostic.level, _LEVEL_STYLES[diagnostic.level], first_line, err)
        head.highlight_words([f"[{diagnostic.code}]"], "dim")
        # Only sentences are wrapped. Any other line is a command to copy, or a quote from a log.
        body = [
            wrap(line, err) if line.endswith((".", "?")) else Text(line) for line in other_lines
        ]
        say(Text("\n").join([head, *body]))


def print_json(document: Mapping[str, Any]) -> None:
    """Print one JSON document to stdout. Its key `diagnostics` may hold Diagnostic objects."""
    from orchestrator.results.store.files import encode_document

    if "diagnostics" in document:
        diagnostics = list(map(_diagnostic_document, document["diagnostics"]))
        document = {**document, "diagnostics": diagnostics}
    sys.stdout.buffer.write(encode_document(document))
    sys.stdout.flush()


def _diagnostic_document(diagnostic: Diagnostic) -> dict[str, Any]:
    origin = diagnostic.origin
    return {
        "level": diagnostic.level,
        "code": diagnostic.code,
        "message": str(diagnostic),  # This includes the place and the remedy, so it stands alone.
        "remedy": diagnostic.remedy,
        "source": diagnostic.source,
        "file": origin.file if origin else None,
        "line": origin.line if origin else None,
        "key": origin.key if origin else "",
    }


def format_rate(value: float | None) -> str:
    """Format a throughput for a table, with fewer decimals as it grows. None becomes "-"."""
    if value is None:
        return "-"
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def format_duration(seconds: float | None) -> str:
    """Format seconds as M:SS, or as H:MM:SS from one hour on. None becomes an empty string."""
    if seconds is None:
        return ""
    minutes, rest = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def count_healthy(states: Sequence[str]) -> str:
    """Say how many of a deployment's processes are healthy, given the state of each."""
    healthy = sum(state in ("healthy", "ready") for state in states)
    return f"{healthy} of {len(states)} processes are healthy"


def elapsed() -> str:
    """Return the time since the command began, such as "1:05". All progress shows this clock."""
    return format_duration(time.monotonic() - _STARTED_AT)
