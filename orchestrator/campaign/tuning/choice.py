"""Chooses the next layouts: first what has never been measured, then what may beat the best."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from orchestrator.campaign.tuning.concurrency import ConcurrencySearch
from orchestrator.campaign.tuning.prediction import Prediction, Predictor
from orchestrator.campaign.tuning.space import (
    Layout,
    LayoutResult,
    LayoutShape,
    SearchSpace,
    best_throughput,
    leader_of,
)

# A layout is worth its model loads if it may reach this many times the best throughput so far.
WORTH_A_LAUNCH = 1.03
# Of the layouts that reach this share of the best prediction, the smallest is tried.
AS_GOOD = 0.985
# Predictions are raised by these factors where the model has least to go on. Of a role that has
# never been the bottleneck, it knows only the least that a worker can do.
OPTIMISM_AT_THE_BOTTLENECK = 1.15
OPTIMISM_FOR_A_NEW_PAIR = 1.1
# A layout shape is given up once this many of its layouts have failed.
MAX_FAILED_LAYOUTS = 2


class Proposal(NamedTuple):
    """Workers and counts that `orch tune` wants to measure next, with a first load and a reason."""

    layout: Layout
    start_concurrency: int
    why: str  # shown to the user
    predicted: float | None = None  # tokens a second per GPU


class LayoutChooser:
    """Decides which layouts (worker settings and counts) `orch tune` measures next."""

    def __init__(self, space: SearchSpace, results: Sequence[LayoutResult]) -> None:
        self._space = space
        self._results = results
        self._predictor = Predictor(space, results)
        self._effects = _SettingEffects(space.shapes)
        self._best = best_throughput(results, space.slo)

    def proposals(self) -> list[Proposal]:
        """Return the layouts worth measuring, most useful first, or [] if the search is over.

        No two have the same worker settings (shape), so any of them may run side by side.
        """
        by_shape: dict[LayoutShape, Proposal] = {}
        for proposal in (*self._unfinished(), *self._unexplored(), *self._promising()):
            by_shape.setdefault(proposal.layout.shape, proposal)
        return list(by_shape.values())

    @cached_property
    def untried(self) -> list[Prediction]:
        """The predictions for the layouts that have not been tried, with the best first."""
        tried = {result.layout for result in self._results}
        untried = [
            prediction
            for predictions in self._predictions.values()
            for prediction in predictions
            if prediction.layout not in tried
        ]
        return sorted(untried, key=lambda prediction: -prediction.throughput)

    def _unfinished(self) -> Iterator[Proposal]:
        """Propose the layouts that were begun and still lack points, as after an interruption."""
        for result in self._results:
            others = [other for other in self._results if other is not result]
            rival = best_throughput(others, self._space.slo)
            start = self._start_concurrency(result.layout)
            if ConcurrencySearch(self._space, result).next_slot(start, rival):
                yield Proposal(result.layout, start, "it has more points to measure")

    def _start_concurrency(self, layout: Layout) -> int:
        for prediction in self._predictions.get(layout.shape, ()):
            if prediction.layout == layout:
                return prediction.concurrency
        return layout.shape.start_concurrency

    def _unexplored(self) -> Iterator[Proposal]:
        """Propose as few layouts as will show every kind of worker and every setting once."""
        covered = [
            shape
            for shape in self._open_shapes
            if shape in self._scores or self._has_working_layout(shape)
        ]
        seen = {worker.identity for shape in covered for worker in shape.workers}

        def count_unseen(shape: LayoutShape) -> int:
            return sum(worker.identity not in seen for worker in shape.workers)

        remaining = [
            shape
            for shape in self._open_shapes
            if shape not in covered and not self._predictor.knows_workers_of(shape)
        ]
        while True:
            remaining = [shape for shape in remaining if not self._effects.follows(shape, covered)]
            if not remaining:
                return
            chosen = max(remaining, key=count_unseen)
            yield _propose_smallest(
                chosen, "no trial has measured these parallel sizes and flags yet"
            )
            seen.update(worker.identity for worker in chosen.workers)
            covered += [shape for shape in remaining if not count_unseen(shape)]

    def _has_working_layout(self, shape: LayoutShape) -> bool:
        return any(not result.has_failed for result in self._results_of(shape))

    def _promising(self) -> list[Proposal]:
        """Propose the layouts that may beat the best so far, with the most promising first."""
        hopes = []
        for shape in self._open_shapes:
            if hope := self._best_predicted(shape) or self._worth_a_first_try(shape):
                hopes.append(hope)
        return [proposal for _, proposal in sorted(hopes, key=lambda hope: -hope[0])]

    def _best_predicted(self, shape: LayoutShape) -> tuple[float, Proposal] | None:
        """Propose untried worker counts for the settings in `shape`, if they are predicted to win.

        Return an optimistic throughput per GPU with the proposal, or None if no counts promise
        that.
        """
        hoped_for = {
            prediction: prediction.throughput * self._optimism(prediction.layout)
            for prediction in self.untried
            if prediction.layout.shape == shape
        }
        worthy = [
            prediction
            for prediction, throughput in hoped_for.items()
            if throughput > WORTH_A_LAUNCH * self._best
        ]
        if not worthy:
            return None
        as_good = (other for other in worthy if other.throughput >= AS_GOOD * worthy[0].throughput)
        chosen = min(as_good, key=lambda prediction: prediction.layout.gpus)
        why = f"it is predicted to reach {chosen.throughput:,.0f} tokens/s per GPU"
        return hoped_for[chosen], Proposal(
            chosen.layout, chosen.concurrency, why, chosen.throughput
        )

    def _worth_a_first_try(self, shape: LayoutShape) -> tuple[float, Proposal] | None:
        """Propose one worker in each role, if the settings in `shape` are untried and may yet win.

        Return the throughput per GPU that is hoped for with the proposal, or else None.
        """
        if self._results_of(shape):
            return None
        if self._predictor.knows_workers_of(shape):
            if self._best or not self._predictor.may_meet_slo(shape):
                return None
            return 0, _propose_smallest(
                shape,
                "its prefill and decode workers each met their part of the SLO in other trials",
            )
        estimate = self._effects.estimate(shape, self._scores)
        if estimate <= WORTH_A_LAUNCH * self._best:
            return None
        return estimate, _propose_smallest(
            shape, "it combines settings that each did well in other trials"
        )

    def _optimism(self, layout: Layout) -> float:
        """Return the factor by which an untried layout's predicted throughput is raised, or 1.

        It is raised if its pair of worker settings has never run. It is also raised if it shifts
        workers to the role that limits the best layout with those settings, unless that shift has
        been tried.
        """
        same_shape = self._results_of(layout.shape)
        if not same_shape:
            return OPTIMISM_FOR_A_NEW_PAIR
        leader = leader_of(same_shape, self._space.slo)
        best = leader.best(self._space.slo) if leader else None
        if not (leader and best and best.bottleneck):
            return 1
        direction = {"prefill": 1, "decode": -1}.get(best.bottleneck.stage, 0)

        def relieves_bottleneck(other: Layout) -> bool:
            return (other.log_ratio - leader.layout.log_ratio) * direction > 0

        was_tried = any(relieves_bottleneck(result.layout) for result in same_shape)
        return OPTIMISM_AT_THE_BOTTLENECK if relieves_bottleneck(layout) and not was_tried else 1

    def _results_of(self, shape: LayoutShape) -> list[LayoutResult]:
        return [result for result in self._results if result.layout.shape == shape]

    @cached_property
    def _open_shapes(self) -> list[LayoutShape]:
        """The combinations of worker settings not yet given up for failing or missing the SLO."""

        def is_open(results: list[LayoutResult]) -> bool:
            has_met_slo = any(result.best(self._space.slo) for result in results)
            failures = sum(result.has_failed for result in results)
            return not results or (has_met_slo and failures < MAX_FAILED_LAYOUTS)

        return [shape for shape in self._space.shapes if is_open(self._results_of(shape))]

    @cached_property
    def _predictions(self) -> dict[LayoutShape, list[Prediction]]:
        return {shape: self._predictor.predict(shape) for shape in self._open_shapes}

    @cached_property
    def _scores(self) -> dict[LayoutShape, float]:
        """The best measured or predicted throughput per GPU of each combination of worker settings.

        Combinations that have no throughput above 0 are left out.
        """
        scores = {}
        for shape, predictions in self._predictions.items():
            measured = best_throughput(self._results_of(shape), self._space.slo)
            score = max([measured, *(prediction.throughput for prediction in predictions)])
            if score:
                scores[shape] = score
        return scores


def _propose_smallest(shape: LayoutShape, why: str) -> Proposal:
    """Propose measuring the worker settings in `shape` with one worker in each role."""
    return Proposal(Layout(shape, (1,) * len(shape.workers)), shape.start_concurrency, why)


class _SettingEffects:
    """Estimates the throughput of an untried combination of settings from measured combinations.

    It assumes that each value of each varied setting multiplies the throughput by a factor of its
    own. So three flags with three values each need seven launches, and not twenty-seven.
    """

    def __init__(self, shapes: Sequence[LayoutShape]) -> None:
        values = dict.fromkeys(value for shape in shapes for value in shape.entry)
        self._vectors = {
            shape: [1, *(value in shape.entry for value in values)] for shape in shapes
        }

    def follows(self, shape: LayoutShape, known: Sequence[LayoutShape]) -> bool:
        """Return whether the `known` combinations of settings predict `shape`'s throughput."""
        return self._weights(shape, known) is not None

    def estimate(self, shape: LayoutShape, throughputs: Mapping[LayoutShape, float]) -> float:
        """Estimate the throughput of one combination of settings from the throughputs of others.

        Return 0 if the others do not show the effect of each of its settings.
        """
        weights = self._weights(shape, list(throughputs))
        return 0 if weights is None else math.exp(weights @ np.log(list(throughputs.values())))

    def _weights(self, shape: LayoutShape, known: Sequence[LayoutShape]) -> np.ndarray | None:
        """Return weights by which the `known` combinations of settings sum to `shape`, or None.

        Each combination is a vector of 0s and 1s. For example, (a2, b2) is (a2, b1) + (a1, b2) -
        (a1, b1).
        """
        if not known:
            return None
        columns = np.array([self._vectors[other] for other in known], float).T
        wanted = self._vectors[shape]
        weights: np.ndarray = np.linalg.lstsq(columns, wanted)[0]
        return weights if np.allclose(columns @ weights, wanted) else None
