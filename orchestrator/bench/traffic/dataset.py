"""Checks every row of a dataset, and keeps only a sample that is enough for the sweep."""

import hashlib
import heapq
import os
import random
import threading
from dataclasses import dataclass
from pathlib import Path

from orchestrator.bench.traffic.rows import FORMS, Dialogue, Traced, read_row
from orchestrator.bench.traffic.timestamps import OddTimestamp, odd_timestamp
from orchestrator.bench.traffic.values import rows_in
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.sweep import MAX_REQUESTS, Sweep

# Beyond what a sweep needs, so many rows are kept, since some may not fit and a search may climb.
SPARE_ROWS, SPARE_CHARACTERS = 1 << 14, 1 << 25
MAX_TRACE_BLOCKS = 1 << 22
_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True)
class Dataset:
    """It has dialogues or a trace, and never both."""

    dialogues: list[Dialogue]  # drawn by the seed, and a smaller point takes the first of them
    trace: list[Traced]  # its first rows
    without_a_question: int  # Such rows are passed over. ShareGPT's own file has some.
    digest: str
    is_whole: bool
    odd_timestamp: OddTimestamp | None  # With one, the trace cannot be sent at its own times.


_latest: dict[tuple[str, int, int], Dataset] = {}
_reading = threading.Lock()


def dataset_of(sweep: Sweep) -> Dataset:
    """The file is read again only if it has changed, or if more of it is needed."""
    path, most = Path(str(sweep.dataset)).expanduser(), max(sweep.concurrency, default=1)
    needed = sweep.measured_count(most) + sweep.warmup_count(most)
    traced = sweep.num_prompts or (None if sweep.timestamps else needed)
    key = os.path.abspath(path), path.stat().st_mtime_ns if path.exists() else 0, sweep.seed
    with _reading:
        dataset = _latest.get(key)
        is_enough = dataset and (
            len(dataset.dialogues) >= needed or (traced and len(dataset.trace) >= traced)
        )
        if not (dataset and (dataset.is_whole or is_enough)):
            _latest.clear()
            dataset = _latest[key] = _read(path, needed, traced, sweep.seed)
    if sweep.timestamps and dataset.odd_timestamp:
        line, message = dataset.odd_timestamp
        remedy = "Fix or remove that row, or send the trace in a closed loop with --no-timestamps."
        raise InputError.of("bad-dataset", message, remedy, Origin(str(path), line))
    return dataset


def _read(path: Path, needed: int, traced: int | None, seed: int) -> Dataset:
    sample, digest, trace = _Sample(needed, seed), hashlib.sha256(), list[Traced]()
    rows = passed_over = blocks = 0
    trace_lines: list[int] = []
    for line, value in rows_in(path):
        try:
            row = read_row(value)
        except ValueError as error:
            message = f"the row that starts here cannot be sent: {error}"
            raise InputError.of("bad-dataset", message, FORMS, Origin(str(path), line)) from None
        digest.update(repr(row).encode())
        rows += 1
        if isinstance(row, Dialogue) and row.asks:
            sample.offer(row)
        elif isinstance(row, Dialogue):
            passed_over += 1
        elif not traced or len(trace) < max(traced, SPARE_ROWS):
            trace.append(row)
            trace_lines.append(line)
            blocks += len(row.hash_ids)
        if not traced and (blocks > MAX_TRACE_BLOCKS or len(trace) > MAX_REQUESTS):
            message = f"passes the limit of {MAX_TRACE_BLOCKS} blocks or {MAX_REQUESTS} rows here"
            remedy = "Send only its first rows, with --num-prompts."
            raise InputError.of("input-too-large", message, remedy, Origin(str(path), line))
        if sample.rows and trace:
            message = "rows of a Mooncake trace and rows of text meet here"
            raise InputError.of("bad-dataset", message, "Keep one kind.", Origin(str(path), line))
    if not (sample.rows or trace):
        raise InputError.of("bad-dataset", "has no request", FORMS, Origin(str(path)))
    is_whole = len(sample.rows) + len(trace) + passed_over == rows
    odd = odd_timestamp(trace, trace_lines)
    return Dataset(sample.in_order(), trace, passed_over, digest.hexdigest()[:16], is_whole, odd)


class _Sample:
    """Each row draws a ticket, and those with the lowest stay."""

    def __init__(self, needed: int, seed: int) -> None:
        self.rows: list[tuple[float, Dialogue]] = []
        self._needed, self._tickets = needed, random.Random(seed)
        self._characters, self._cut = 0, -1.0

    def offer(self, row: Dialogue) -> None:
        if (ticket := -self._tickets.random()) < self._cut:
            return
        heapq.heappush(self.rows, (ticket, row))
        self._characters += row.characters
        while len(self.rows) > self._needed and (
            len(self.rows) > SPARE_ROWS or self._characters > SPARE_CHARACTERS
        ):
            self._cut, dropped = heapq.heappop(self.rows)
            self._characters -= dropped.characters

    def in_order(self) -> list[Dialogue]:
        """However few of the first are taken, they have short and long rows in true shares."""
        by_size, start = sorted(self.rows, key=lambda x: x[1].characters), self._tickets.random()
        places = sorted(range(len(by_size)), key=lambda n: (start + n * _GOLDEN_RATIO) % 1)
        return [by_size[place][1] for place in places]
