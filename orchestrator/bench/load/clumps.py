"""Detects an answer whose first chunks were buffered on their way, and so arrived in a clump."""

import itertools
from collections.abc import Sequence
from typing import Literal

# "even": the chunks arrived as the server made them.
# "held": the answer was held back once, at its start. Its TTFT is the wait that a user really has,
# and its later chunks give its TPOT.
# "clumped": the answer was buffered so much that neither its TTFT nor its TPOT means anything.
StreamStart = Literal["even", "held", "clumped"]

# Two chunks arrived together if their gap is under a tenth of the answer's mean gap. That limit is
# kept between these bounds, in seconds.
_MIN_CLUMP_GAP = 1e-4
_MAX_CLUMP_GAP = 1e-3
_TOLERATED_ERROR = 0.1  # A clump is ignored if it moves TTFT and TPOT by less than this fraction.


def classify_start(ttft: float, gaps: Sequence[float], tokens: int) -> StreamStart:
    """Return whether an answer's first chunks arrived evenly, were held back once, or were clumped.

    `gaps` are the seconds between its chunks. Chunks that arrive along with the first one raise
    TTFT and lower TPOT. Later clumps move neither figure, and one chunk with several tokens is not
    a clump.
    """
    if not gaps:
        return "clumped" if tokens > 1 else "even"
    first_clump = count_chunks_with_first(gaps)
    if not first_clump:
        return "even"
    second_clump = _count_leading_below(_clump_gap_limit(gaps), gaps[first_clump + 1 :])
    # A decode worker may send prefill's token along with its own first, which happens only once.
    if first_clump == 1 and len(gaps) > 1 and not second_clump:
        return "even"
    if first_clump > _TOLERATED_ERROR * len(gaps):
        return "clumped"
    mean_gap = sum(gaps) / len(gaps)
    if first_clump * mean_gap <= _TOLERATED_ERROR * ttft:
        return "even"
    # A proxy's buffer fills again and again, whereas sglang-router holds decode's stream only
    # until prefill has answered.
    return "clumped" if 2 * second_clump >= first_clump else "held"


def count_chunks_with_first(gaps: Sequence[float]) -> int:
    """Count the later chunks of an answer that arrived together with its first chunk."""
    if not gaps or gaps[0] >= _MAX_CLUMP_GAP:
        return 0
    return _count_leading_below(_clump_gap_limit(gaps), gaps)


def _clump_gap_limit(gaps: Sequence[float]) -> float:
    mean_gap = sum(gaps) / len(gaps)
    return min(max(mean_gap / 10, _MIN_CLUMP_GAP), _MAX_CLUMP_GAP)


def _count_leading_below(limit: float, gaps: Sequence[float]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda gap: gap < limit, gaps))
