"""Loads a dataset: checks every row, and keeps in memory only as many as the sweep needs."""

import hashlib
import heapq
import itertools
import os
import random
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.bench.traffic.dataset_file import (
    ROW_FORMS,
    Dialogue,
    TraceRow,
    dataset_error,
    read_rows,
)
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.sweep import MAX_REQUESTS, Sweep

# Up to this much is kept even if the sweep needs less, because some rows may not fit the context
# and a search may go on to a higher concurrency.
SPARE_ROWS = 1 << 14
SPARE_CHARACTERS = 1 << 25
MAX_TRACE_BLOCKS = 1 << 22

HOUR_MS = 3_600_000
# A pause in a trace is taken for a mistake if it is over an hour, and this many times the rest.
ODD_PAUSE_FACTOR = 10
_GOLDEN_RATIO = 0.6180339887498949


class TimestampProblem(NamedTuple):
    """A line of a request trace whose timestamp is missing, or is far from the others."""

    line: int
    message: str


@dataclass(frozen=True)
class Dataset:
    """The requests kept in memory from a dataset file: text dialogues or Mooncake trace rows.

    A dataset never has both kinds.
    """

    dialogues: list[Dialogue]  # A sample that follows the seed. A small point takes the first ones.
    trace: list[TraceRow]  # The first rows of the file, in order.
    without_a_question: int  # How many rows were skipped for that. ShareGPT's own file has some.
    digest: str  # A hash of all the file's rows.
    is_whole: bool  # True if every usable row was kept.
    timestamp_problem: TimestampProblem | None

    def has_enough(self, dialogues: int, trace_rows: int | None) -> bool:
        """Return whether this many dialogues or trace rows are in memory, or the whole file is.

        A `trace_rows` of None asks for the whole trace.
        """
        has_trace_rows = trace_rows is not None and len(self.trace) >= trace_rows
        return self.is_whole or len(self.dialogues) >= dialogues or has_trace_rows


# This holds only the latest dataset, by its path, its time of change and the seed.
_cache: dict[tuple[str, int, int], Dataset] = {}
_cache_lock = threading.Lock()


def load_dataset(sweep: Sweep) -> Dataset:
    """Return the sweep's dataset. The file is read again only if it changed or more is needed."""
    path = Path(str(sweep.dataset)).expanduser()
    highest = max(sweep.concurrency, default=1)
    requests = sweep.measured_count(highest) + sweep.warmup_count(highest)
    # A trace that is sent at its own times is sent whole, unless num_prompts cuts it.
    trace_rows = sweep.num_prompts or (None if sweep.timestamps else requests)
    key = (os.path.abspath(path), path.stat().st_mtime_ns if path.exists() else 0, sweep.seed)
    with _cache_lock:
        if key not in _cache or not _cache[key].has_enough(requests, trace_rows):
            _cache.clear()
            _cache[key] = _read_dataset(path, requests, trace_rows, sweep.seed)
        dataset = _cache[key]
    if sweep.timestamps and dataset.timestamp_problem:
        line, message = dataset.timestamp_problem
        remedy = "Fix or remove that row, or send the trace in a closed loop with --no-timestamps."
        raise dataset_error(path, line, message, remedy)
    return dataset


def _read_dataset(path: Path, dialogues: int, trace_rows: int | None, seed: int) -> Dataset:
    """Read a dataset file, and keep a random sample of its dialogues or its first trace rows.

    At least `dialogues` or `trace_rows` are kept, if the file has that many. With None, the whole
    Mooncake trace is kept.
    """
    sample = _DialogueSample(dialogues, seed)
    digest = hashlib.sha256()
    trace: list[TraceRow] = []
    trace_lines: list[int] = []
    row_count = without_a_question = blocks = 0
    for line, row in read_rows(path):
        digest.update(_text_for_digest(row).encode())
        row_count += 1
        if isinstance(row, Dialogue) and row.has_question:
            sample.offer(row)
        elif isinstance(row, Dialogue):
            without_a_question += 1
        elif not trace_rows or len(trace) < max(trace_rows, SPARE_ROWS):
            trace.append(row)
            trace_lines.append(line)
            blocks += len(row.hash_ids)
        if not trace_rows and (blocks > MAX_TRACE_BLOCKS or len(trace) > MAX_REQUESTS):
            message = (
                f"the trace exceeds the limit of {MAX_TRACE_BLOCKS} blocks or {MAX_REQUESTS} rows "
                "at this line"
            )
            remedy = "Send only its first rows, with --num-prompts."
            raise InputError.of("input-too-large", message, remedy, Origin(str(path), line))
        if sample and trace:
            message = "the dataset mixes rows of a Mooncake trace with rows of text"
            raise dataset_error(path, line, message, "Keep only one kind of row.")
    if not (sample or trace):
        raise dataset_error(path, None, "has no request", ROW_FORMS)
    return Dataset(
        sample.in_sending_order(),
        trace,
        without_a_question,
        digest=digest.hexdigest()[:16],
        is_whole=len(sample) + len(trace) + without_a_question == row_count,
        timestamp_problem=_find_timestamp_problem(trace, trace_lines),
    )


def _text_for_digest(row: Dialogue | TraceRow) -> str:
    """Return the text that is hashed for one row of a dataset file, to identify the file's content.

    Stored points hold that hash, and --resume and `compare` go by it, so this must never change.
    """
    if isinstance(row, Dialogue):
        return (
            f"Dialogue(said={row.messages!r}, output_tokens={row.output_tokens}, "
            f"is_one_request={row.is_one_request})"
        )
    return (
        f"Traced(input_length={row.input_length}, output_length={row.output_length}, "
        f"hash_ids={row.hash_ids}, timestamp={row.timestamp})"
    )


class _DialogueSample:
    """A uniform random sample of dialogues, which takes bounded memory however many are offered.

    Each dialogue gets a random priority, and those with the lowest are dropped.
    """

    def __init__(self, needed: int, seed: int) -> None:
        self._needed = needed
        self._random = random.Random(seed)
        self._heap: list[tuple[float, Dialogue]] = []
        self._characters = 0
        self._last_dropped_priority = -1.0

    def __len__(self) -> int:
        return len(self._heap)

    def offer(self, dialogue: Dialogue) -> None:
        """Consider a dialogue for the random sample, and drop others if that grows too large."""
        priority = -self._random.random()
        if priority < self._last_dropped_priority:
            return
        heapq.heappush(self._heap, (priority, dialogue))
        self._characters += dialogue.characters
        while len(self._heap) > self._needed and (
            len(self._heap) > SPARE_ROWS or self._characters > SPARE_CHARACTERS
        ):
            self._last_dropped_priority, dropped = heapq.heappop(self._heap)
            self._characters -= dropped.characters

    def in_sending_order(self) -> list[Dialogue]:
        """Return the sample, ordered so that even its first few rows mix short and long fairly."""
        by_size = sorted((dialogue for _, dialogue in self._heap), key=lambda row: row.characters)
        start = self._random.random()
        # Multiples of the golden ratio spread evenly over any range, however few are taken.
        order = sorted(range(len(by_size)), key=lambda rank: (start + rank * _GOLDEN_RATIO) % 1)
        return [by_size[rank] for rank in order]


def _find_timestamp_problem(
    rows: Sequence[TraceRow], lines: Sequence[int]
) -> TimestampProblem | None:
    """Find a request of a trace that lacks the timestamp that others have, or is far off in time.

    `lines` has each row's line number in the trace's file.
    """
    timed: list[tuple[float, int]] = []
    untimed: list[int] = []
    for row, line in zip(rows, lines, strict=True):
        if row.timestamp is None:
            untimed.append(line)
        else:
            timed.append((row.timestamp, line))
    if timed and untimed:
        message = f"the row that starts here has no timestamp, and {len(timed)} other rows have one"
        return TimestampProblem(untimed[0], message)
    if len(timed) < 2:
        return None

    timed.sort()
    pauses = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(timed)]
    longest = max(pauses)
    if longest <= max(HOUR_MS, ODD_PAUSE_FACTOR * (sum(pauses) - longest)):
        return None
    # The odd row is on the side of the pause that has fewer rows.
    rows_before = pauses.index(longest) + 1
    if rows_before < len(timed) / 2:
        line, side = timed[rows_before - 1][1], "before"
    else:
        line, side = timed[rows_before][1], "after"
    hours = f"{longest / HOUR_MS:,.1f} hours"
    message = f"the timestamp of the row that starts here is {hours} {side} the other rows"
    return TimestampProblem(line, message)
