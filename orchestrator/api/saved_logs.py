"""Reads the logs that were saved when a deployment was taken down."""

from collections import deque
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from orchestrator.api.context import controller_for
from orchestrator.spec.diagnostics import InputError, suggest


class SavedLogs(NamedTuple):
    """The ends of the logs of a deployment that is down. Their secrets were masked on saving."""

    folder: Path
    date: datetime
    processes: list[str]
    lines: list[tuple[str, str]]  # Each is a process's name and one line of its log.


def saved_logs(name: str | None, process: str | None, lines: int) -> SavedLogs | None:
    """Return the last lines of a deployment's saved logs, or None if none were saved.

    Without a `name`, the logs are those that were saved last. `process` is a process or a role.
    """
    store = controller_for(None).store
    files = list(store.logs(name).glob("*.log") if name else store.home.glob("logs/*/*.log"))
    if not files:
        return None
    newest = max(files, key=lambda file: file.stat().st_mtime)
    by_process = {file.stem: file for file in sorted(files) if file.parent == newest.parent}
    chosen = [stem for stem in by_process if not process or f"{stem}-".startswith(f"{process}-")]
    if not chosen:
        message = f'{newest.parent} has no log of a process "{process}"'
        raise InputError.of("no-such-process", message, suggest(str(process), by_process))
    ends = [(stem, line) for stem in chosen for line in _last_lines(by_process[stem], lines)]
    date = datetime.fromtimestamp(newest.stat().st_mtime).astimezone()
    return SavedLogs(newest.parent, date, chosen, ends)


def _last_lines(file: Path, count: int) -> list[str]:
    with file.open(encoding="utf-8", errors="replace") as log:
        return [line.rstrip("\n") for line in deque(log, count)]
