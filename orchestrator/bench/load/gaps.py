"""Statistics of the gaps between chunks (inter-token latency), kept in fixed memory."""

import numpy as np
from numpy.typing import NDArray

# The bits of a positive float32 rise with its value, so dropping the low bits gives logarithmic
# bins. Dropping ten of them leaves bins that are 0.012% wide.
_DROPPED_BITS = 10
_SHORTEST = np.float32(2**-24)
_LONGEST = np.float32(2**20)
_FIRST_BIN = int(_SHORTEST.view(np.int32)) >> _DROPPED_BITS
_BIN_COUNT = (int(_LONGEST.view(np.int32)) >> _DROPPED_BITS) - _FIRST_BIN + 1


class GapHistogram:
    """A histogram of the seconds between streamed chunks, of which a benchmark has many millions.

    The mean and the standard deviation are exact. A percentile is right to about 1 part in 10,000.
    """

    def __init__(self) -> None:
        self.count = 0
        self._sum = 0.0
        self._sum_of_squares = 0.0
        self._bins = np.zeros(_BIN_COUNT, np.int64)

    def add(self, float32s: bytes) -> None:
        """Add gaps, given as the raw bytes of an array of float32 seconds."""
        seconds = np.frombuffer(float32s, np.float32)
        self.count += seconds.size
        self._sum += float(seconds.sum(dtype=np.float64))
        self._sum_of_squares += float(np.square(seconds, dtype=np.float64).sum())
        bits = seconds.clip(_SHORTEST, _LONGEST).view(np.int32)
        np.add.at(self._bins, (bits >> _DROPPED_BITS) - _FIRST_BIN, 1)

    @property
    def mean(self) -> float:
        return self._sum / max(self.count, 1)

    @property
    def std(self) -> float:
        variance = self._sum_of_squares / max(self.count, 1) - self.mean**2
        return float(max(variance, 0) ** 0.5)

    def percentiles(self, percents: list[float]) -> NDArray[np.float64]:
        """Return these percentiles in seconds, interpolated between ranks as numpy's are."""
        ranks = np.array(percents) / 100 * (self.count - 1)
        below = self._seconds_at(np.floor(ranks))
        above = self._seconds_at(np.ceil(ranks))
        return np.asarray(below + (above - below) * (ranks % 1))

    def _seconds_at(self, ranks: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return, for each whole rank in sorted order, the middle of the bin that holds it."""
        bins = np.searchsorted(self._bins.cumsum(), ranks, side="right") + _FIRST_BIN
        half_a_bin = 1 << (_DROPPED_BITS - 1)
        middle_bits = ((bins << _DROPPED_BITS) | half_a_bin).astype(np.int32)
        return middle_bits.view(np.float32).astype(np.float64)
