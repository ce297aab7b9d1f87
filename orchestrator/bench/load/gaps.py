"""The gaps between chunks, in fixed memory: a large point has tens of millions."""

import numpy as np
from numpy.typing import NDArray

# A positive float32's bits rise with its value, so dropping the low ones gives logarithmic bins.
_DROPPED_BITS = 10  # which leaves bins 0.012% wide
_SHORTEST, _LONGEST = np.float32(2**-24), np.float32(2**20)
_FIRST_BIN = int(_SHORTEST.view(np.int32)) >> _DROPPED_BITS
_BINS = (int(_LONGEST.view(np.int32)) >> _DROPPED_BITS) - _FIRST_BIN + 1


class GapHistogram:
    """The mean and the deviation are exact. A percentile is right to about 1 part in 10,000."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = self._sum_of_squares = 0.0
        self._bins = np.zeros(_BINS, np.int64)

    def add(self, float32s: bytes) -> None:
        seconds = np.frombuffer(float32s, np.float32)
        self.count += seconds.size
        self._sum += float(seconds.sum(dtype=np.float64))
        self._sum_of_squares += float(np.square(seconds, dtype=np.float64).sum())
        bins = (seconds.clip(_SHORTEST, _LONGEST).view(np.int32) >> _DROPPED_BITS) - _FIRST_BIN
        np.add.at(self._bins, bins, 1)

    @property
    def mean(self) -> float:
        return self._sum / max(self.count, 1)

    @property
    def std(self) -> float:
        return float(max(self._sum_of_squares / max(self.count, 1) - self.mean**2, 0) ** 0.5)

    def percentiles(self, percents: list[float]) -> NDArray[np.float64]:
        ranks, totals = np.array(percents) / 100 * (self.count - 1), self._bins.cumsum()

        def at(whole_ranks: NDArray[np.float64]) -> NDArray[np.float64]:
            bins = np.searchsorted(totals, whole_ranks, side="right") + _FIRST_BIN
            middles = (bins << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).astype(np.int32)
            return middles.view(np.float32).astype(np.float64)

        below, above = at(np.floor(ranks)), at(np.ceil(ranks))
        return np.asarray(below + (above - below) * (ranks % 1))
