"""Shows the list of past runs that `orch runs` found."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.text import Text

from orchestrator.cli.terminal.output import format_rate, out
from orchestrator.cli.terminal.tables import print_table
from orchestrator.results.history import PastRun

_VERDICT_STYLES = {"valid": "green", "unverified": "yellow", "unfinished": "yellow"}


def history_document(runs: Sequence[PastRun]) -> dict[str, Any]:
    """Return the data that `orch runs --json` prints."""
    documents = [asdict(run) | {"date": run.date.isoformat(), "out": str(run.out)} for run in runs]
    return {"runs": documents}


def print_history(runs: Sequence[PastRun], max_rows: int) -> None:
    """Print a table of the first `max_rows` runs, and say how many older ones were left out."""
    headers = ("date", "run", "layout", "best total tok/s", "verdict", "folder")
    print_table(headers, map(_row, runs[:max_rows]))
    if len(runs) > max_rows:
        out.print(f"{len(runs) - max_rows} older runs are not shown. To see them, raise --last.")


def _row(run: PastRun) -> tuple[object, ...]:
    best = format_rate(run.tput_per_gpu or run.total_token_throughput or None)
    if run.tput_per_gpu:
        best += " per GPU"
    if run.concurrency:
        best += f" at conc {run.concurrency}"
    verdict = f"{run.verdict}, simulated" if run.simulated else run.verdict
    return (
        f"{run.date:%Y-%m-%d %H:%M}",
        Text.assemble((run.name, "bold"), *(f" #{tag}" for tag in run.tags)),
        run.layout or "-",
        best,
        Text(verdict, _VERDICT_STYLES.get(run.verdict, "bold red")),
        min(str(run.out), os.path.relpath(run.out), key=len),
    )
