"""Stores the time series that are sampled during a point, from the servers, GPUs and NICs.

docs/reference/run-folder.md says what each column means.
"""

import contextlib
import csv
import io
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

Table = Literal["servers", "gpus", "nics"]
Row = dict[str, Any]  # One sample, by column. A column that was not measured is left out.

_TIMERS = (
    "request", "first_token", "queue", "admission", "forward", "send", "kv_wait", "transfer",
    "handover", "next_token",
)  # fmt: skip
# The text columns of each table, which identify the rank, GPU or NIC that a row is about.
NAMES: dict[Table, tuple[str, ...]] = {
    "servers": ("process", "role", "rank"),
    "gpus": ("process", "role", "host", "gpu"),
    "nics": ("host", "device"),
}
# The numeric columns of each table.
FIGURES: dict[Table, tuple[str, ...]] = {
    "servers": (
        "running", "waiting", "unadmitted", "awaiting_kv", "sending", "in_flight", "kv_usage",
        "accept_length", "prompt_tokens", "output_tokens", "retractions", "failed_transfers",
        "cache_hits", "drafts", "accepted", "retries", "errors", "kv_tokens", "logged_throughput",
        *(f"{timer}_{part}" for timer in _TIMERS for part in ("seconds", "count")),
        "transferred_tokens",
    ),
    "gpus": (
        "power_w", "clock_mhz", "temperature_c", "busy", "memory_gib", "power_capped", "throttled",
        "ecc_errors",
    ),
    "nics": ("sent_bytes", "received_bytes", "retransmissions"),
}  # fmt: skip


class SeriesFolder:
    """The folder of one point's time series, with a CSV file for each table.

    Rows are written as they arrive, so that a long point takes no more memory than a short one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._write_lock = threading.Lock()

    def clear(self) -> None:
        """Delete the CSV files, which an interrupted attempt at this point may have left."""
        for table in NAMES:
            self._file(table).unlink(missing_ok=True)

    def append(self, table: Table, rows: Iterable[Row]) -> None:
        """Add rows to a table's CSV file. Several threads may call this at once."""
        text = io.StringIO()
        writer = csv.DictWriter(text, ("time", *NAMES[table], *FIGURES[table]))
        writer.writerows({key: _shorten(cell) for key, cell in row.items()} for row in rows)
        with self._write_lock:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._file(table).open("a", encoding="utf-8", newline="") as file:
                header = "" if file.tell() else ",".join(writer.fieldnames) + "\r\n"
                file.write(header + text.getvalue())

    def read(self, table: Table) -> Iterator[Row]:
        """Yield a table's rows in order. A missing file has none, and a damaged row is skipped."""
        with (
            contextlib.suppress(OSError, csv.Error),
            self._file(table).open(encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            for cells in csv.DictReader(file):
                if row := _parse_row(table, cells):
                    yield row

    def _file(self, table: Table) -> Path:
        return self.path / f"{table}.csv"


def _parse_row(table: Table, cells: dict[str, str]) -> Row | None:
    """Convert the cells of a CSV line to a row. Return None if the line is cut short or damaged."""
    if any(cells.get(column) is None for column in ("time", *NAMES[table])):
        return None
    try:
        row: Row = {column: float(cells[column]) for column in FIGURES[table] if cells.get(column)}
        row["time"] = float(cells["time"])
    except ValueError:
        return None
    return row | {column: cells[column] for column in NAMES[table]}


def _shorten(cell: object) -> object:
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() else round(cell, 6)
