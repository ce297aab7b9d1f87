"""Results go to stdout; progress and diagnostics go to stderr. Users' text is never markup."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, cast

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.diagnostics import Diagnostic

_UNLIMITED_WIDTH = 10_000
_LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}


class _Stderr(io.TextIOBase):
    """Drops what cannot be written, so that a closed terminal or pipe never stops a teardown."""

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return sys.stderr.encoding

    def isatty(self) -> bool:
        return sys.stderr.isatty()

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            data = text.encode(self.encoding, "backslashreplace")
            while data:
                data = data[os.write(2, data) :]
        return len(text)


out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(
    markup=False, emoji=False, highlight=False, soft_wrap=True, file=cast(IO[str], _Stderr())
)


def say(message: str | Text) -> None:
    err.print(message)


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for found in diagnostics:
        first, newline, rest = str(found).partition("\n")
        label = (f"{found.level}: ", _LEVEL_STYLES[found.level])
        # A rule's code is what a reader waives it by, or asks `orch explain` about.
        code = (f" [{found.code}]" if found.source else "", "dim")
        say(Text.assemble(label, first, code, newline, rest))


def print_json(document: Mapping[str, Any]) -> None:
    from orchestrator.store.files import encode_document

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


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()
) -> Table:
    """`right` lists the columns of numbers."""
    made, numeric = Table(box=None, pad_edge=False, header_style="bold"), set(right)
    for index, header in enumerate(headers):
        made.add_column(header, justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return made


def print_table(made: Table, console: Console = out) -> None:
    """A terminal wraps it to fit. In a file or a pipe, a row stays on one line."""
    if console.is_terminal:
        console.print(made, soft_wrap=False)
        return
    options = console.options.update_width(_UNLIMITED_WIDTH)
    for line in console.render_lines(made, options, pad=False):
        console.print("".join(segment.text for segment in line).rstrip())


def clock(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(max(int(seconds), 0), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )
