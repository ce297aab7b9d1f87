"""Tells a stream that was held back on its way from one that arrived as it was made."""

import itertools
from collections.abc import Sequence
from typing import Literal

# A "held" stream waited once, at its start. Its TTFT is the wait that a user really has, and its
# later chunks give its TPOT. A "clumped" one has no TTFT or TPOT to speak of.
StreamStart = Literal["even", "held", "clumped"]

# Chunks came together if the gap is a tenth of the stream's mean, within these bounds in seconds.
_TOGETHER_BOUNDS = (1e-4, 1e-3)
_TOLERATED_ERROR = 0.1


def classify_start(ttft: float, gaps: Sequence[float], tokens: int) -> StreamStart:
    """Judges what came along with the first chunk, which raises TTFT and lowers TPOT.

    Later clumps move neither figure, and a chunk that holds several tokens is no clump.
    """
    if not gaps:
        return "clumped" if tokens > 1 else "even"
    first = count_chunks_with_first(gaps)
    if not first:
        return "even"
    mean = sum(gaps) / len(gaps)
    second = _leading_below(_longest_gap_in_a_clump(gaps), gaps[first + 1 :])
    # A decode worker may send prefill's token along with its own first, which happens only once.
    if first == 1 and len(gaps) > 1 and not second:
        return "even"
    if first > _TOLERATED_ERROR * len(gaps):
        return "clumped"
    if first * mean <= _TOLERATED_ERROR * ttft:
        return "even"
    # A buffer fills again. sglang-router holds decode's stream only until prefill has answered.
    return "clumped" if 2 * second >= first else "held"


def count_chunks_with_first(gaps: Sequence[float]) -> int:
    """Count the later chunks that arrived together with the first."""
    if not gaps or gaps[0] >= _TOGETHER_BOUNDS[1]:
        return 0
    return _leading_below(_longest_gap_in_a_clump(gaps), gaps)


def _longest_gap_in_a_clump(gaps: Sequence[float]) -> float:
    shortest, longest = _TOGETHER_BOUNDS
    return min(max(sum(gaps) / len(gaps) / 10, shortest), longest)


def _leading_below(limit: float, gaps: Sequence[float]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda gap: gap < limit, gaps))
