"""Finds the row whose timestamp would change how a whole Mooncake trace is sent."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.bench.traffic.rows import Traced

HOUR_MS = 3_600_000
# A pause is taken for a mistake if it is over an hour, and so many times the rest of the trace.
ODD_PAUSE_FACTOR = 10


class OddTimestamp(NamedTuple):
    line: int
    message: str


def odd_timestamp(rows: Sequence[Traced], lines: Sequence[int]) -> OddTimestamp | None:
    """Return a row that lacks the timestamp which others have, or is by another clock."""
    timed: list[tuple[float, int]] = []
    untimed: list[int] = []
    for row, line in zip(rows, lines, strict=True):
        if row.timestamp is None:
            untimed.append(line)
        else:
            timed.append((row.timestamp, line))
    if timed and untimed:
        message = f"the row that starts here has no timestamp, and {len(timed)} other rows have one"
        return OddTimestamp(untimed[0], message)
    if len(timed) < 2:
        return None

    timed.sort()
    pauses = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(timed)]
    longest = max(pauses)
    if longest <= max(HOUR_MS, ODD_PAUSE_FACTOR * (sum(pauses) - longest)):
        return None
    rows_before = pauses.index(longest) + 1
    if rows_before < len(timed) / 2:
        line, side = timed[rows_before - 1][1], "before"
    else:
        line, side = timed[rows_before][1], "after"
    hours = f"{longest / HOUR_MS:,.1f} hours"
    message = f"the timestamp of the row that starts here is {hours} {side} the other rows"
    return OddTimestamp(line, message)
