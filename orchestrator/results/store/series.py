"""What is sampled during a point, as one CSV file for each kind of source."""

import contextlib
import csv
import io
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

Table = Literal["servers", "gpus", "nics"]
Row = dict[str, Any]  # It lacks the columns that were not measured.

_TIMERS = (
    "request", "first_token", "queue", "admission", "forward", "send", "kv_wait", "transfer",
    "handover", "next_token",
)  # fmt: skip
# A row's first columns are text, and say what was measured.
NAMES: dict[Table, tuple[str, ...]] = {
    "servers": ("process", "role", "rank"),
    "gpus": ("process", "role", "host", "gpu"),
    "nics": ("host", "device"),
}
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
    """Rows go to the disk as they come, so that a long point takes no more memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._writing = path, threading.Lock()

    def clear(self) -> None:
        """Removes what an attempt that was cut short has left."""
        for table in NAMES:
            self._file(table).unlink(missing_ok=True)

    def append(self, table: Table, rows: Iterable[Row]) -> None:
        writer = csv.DictWriter(text := io.StringIO(), ("time", *NAMES[table], *FIGURES[table]))
        writer.writerows({key: _short(cell) for key, cell in row.items()} for row in rows)
        with self._writing:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._file(table).open("a", encoding="utf-8", newline="") as file:
                header = "" if file.tell() else ",".join(writer.fieldnames) + "\r\n"
                file.write(header + text.getvalue())

    def read(self, table: Table) -> Iterator[Row]:
        """A missing file reads as empty, and a damaged row is passed over."""
        names, figures = NAMES[table], FIGURES[table]
        with (
            contextlib.suppress(OSError, csv.Error),
            self._file(table).open(encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            for cells in csv.DictReader(file):
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    row: Row = {key: float(cells[key]) for key in figures if cells.get(key)}
                    yield row | {"time": float(cells["time"])} | {k: cells[k] + "" for k in names}

    def _file(self, table: Table) -> Path:
        return self.path / f"{table}.csv"


def _short(cell: object) -> object:
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() else round(cell, 6)
