"""Estimates a family of layouts from others that have its settings in other combinations."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from orchestrator.campaign.tuning.space import Family


class Effects:
    """Takes each value of each axis to multiply the throughput by a factor of its own.

    So three flags with three values each need seven launches, and not twenty-seven.
    """

    def __init__(self, families: Sequence[Family]) -> None:
        parts: list[Hashable] = list({part: None for x in families for part in x.entry})
        self._rows = {x: [1, *(part in x.entry for part in parts)] for x in families}

    def follows_from(self, family: Family, known: Sequence[Family]) -> bool:
        return self._weights(family, known) is not None

    def estimate(self, family: Family, scores: dict[Family, float]) -> float:
        weights = self._weights(family, list(scores))
        return 0 if weights is None else math.exp(weights @ np.log(list(scores.values())))

    def _weights(self, family: Family, known: Sequence[Family]) -> np.ndarray | None:
        """Writes its settings as a sum of those of the known families, if that can be done."""
        if not known:
            return None
        columns, wanted = np.array([self._rows[x] for x in known], float).T, self._rows[family]
        weights: np.ndarray = np.linalg.lstsq(columns, wanted)[0]
        return weights if np.allclose(columns @ weights, wanted) else None
