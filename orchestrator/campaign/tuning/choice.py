"""Chooses the next trials: first what has never been measured, then what may beat the best."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from orchestrator.campaign.tuning.climb import Climb
from orchestrator.campaign.tuning.effects import Effects
from orchestrator.campaign.tuning.prediction import Prediction, Predictor
from orchestrator.campaign.tuning.space import Candidate, Family, Space, Trial, best_throughput

WORTH_A_LOAD = 1.03  # times the best throughput so far
AS_GOOD = 0.985  # Of layouts that are predicted to be this near, the smallest is tried.
# The model gets the benefit of the doubt where it has least to go on. Of a role that has never
# been the limit, it knows only the least that a worker can do.
TOWARD_THE_BOTTLENECK, NEW_PAIRING = 1.15, 1.1
MOST_FAILED_TRIALS = 2  # of a family


class Proposal(NamedTuple):
    candidate: Candidate
    start: int  # the first concurrency
    why: str
    predicted: float | None = None  # tokens a second for each GPU


class Chooser:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space, self._trials = space, trials
        self._predictor = Predictor(space, trials)
        self._best = best_throughput(trials, space.slo)

    def proposals(self) -> list[Proposal]:
        """The most useful is first. Each is of another family, so any may run side by side."""
        found: dict[Family, Proposal] = {}
        for proposal in (*self._unfinished(), *self._unknown(), *self._promising()):
            found.setdefault(proposal.candidate.family, proposal)
        return list(found.values())

    @cached_property
    def untried(self) -> list[Prediction]:
        """The layouts that have not been measured and can be predicted, with the best first."""
        tried = {trial.candidate for trial in self._trials}
        found = (each for own in self._predictions.values() for each in own)
        return sorted((x for x in found if x.candidate not in tried), key=lambda x: -x.throughput)

    @cached_property
    def _predictions(self) -> dict[Family, list[Prediction]]:
        return {family: self._predictor.predictions(family) for family in self._open}

    @cached_property
    def _open(self) -> list[Family]:
        """The families that have not been given up, for failing or for missing the SLO."""

        def is_open(own: list[Trial]) -> bool:
            has_met = any(trial.best(self._space.slo) for trial in own)
            return not own or (has_met and sum(x.has_failed for x in own) < MOST_FAILED_TRIALS)

        return [family for family in self._space.families if is_open(self._trials_of(family))]

    def _trials_of(self, family: Family) -> list[Trial]:
        return [trial for trial in self._trials if trial.candidate.family == family]

    def _unfinished(self) -> Iterator[Proposal]:
        for trial in self._trials:
            rival = best_throughput([x for x in self._trials if x is not trial], self._space.slo)
            start = self._start_of(trial.candidate)
            if Climb(self._space, trial).next_slot(start, rival):
                yield Proposal(trial.candidate, start, "it has more points to measure")

    def _start_of(self, candidate: Candidate) -> int:
        own = self._predictions.get(candidate.family, ())
        return next(
            (x.concurrency for x in own if x.candidate == candidate), candidate.family.start
        )

    def _unknown(self) -> Iterator[Proposal]:
        """Gives the fewest families whose smallest layouts show each shape and each setting."""
        known = [x for x in self._open if self._scores.get(x) or self._is_under_way(x)]
        seen = {shape.identity for family in known for shape in family.shapes}
        left = [x for x in self._open if x not in known and not self._predictor.knows(x)]
        while left := [x for x in left if not self._effects.follows_from(x, known)]:
            family = max(left, key=lambda x: sum(s.identity not in seen for s in x.shapes))
            yield _smallest(family, "its shapes or flags have not been measured")
            seen.update(shape.identity for shape in family.shapes)
            known += [x for x in left if all(shape.identity in seen for shape in x.shapes)]

    def _is_under_way(self, family: Family) -> bool:
        return any(not trial.has_failed for trial in self._trials_of(family))

    def _promising(self) -> list[Proposal]:
        found: list[tuple[float, Proposal]] = []
        for family in self._open:
            own = [each for each in self.untried if each.candidate.family == family]
            hopes = {each: each.throughput * self._doubt(each.candidate) for each in own}
            if worthy := [x for x in own if hopes[x] > WORTH_A_LOAD * self._best]:
                near = (x for x in worthy if x.throughput >= AS_GOOD * worthy[0].throughput)
                candidate, throughput, start = chosen = min(near, key=lambda x: x.candidate.gpus)
                why = f"it is predicted to give {throughput:,.0f} tokens/s a GPU"
                found.append((hopes[chosen], Proposal(candidate, start, why, throughput)))
            elif self._trials_of(family):
                continue
            elif self._predictor.knows(family):
                if not self._best and self._predictor.may_meet_slo(family):
                    found.append((0, _smallest(family, "its shapes have met their limits apart")))
            else:
                estimate = self._effects.estimate(family, self._scores)
                if estimate > WORTH_A_LOAD * self._best:
                    why = "it combines settings that did well apart"
                    found.append((estimate, _smallest(family, why)))
        return [proposal for _, proposal in sorted(found, key=lambda pair: -pair[0])]

    def _doubt(self, candidate: Candidate) -> float:
        """The best layout's bottleneck is followed, until a trial has gone too far that way."""
        slo, own = self._space.slo, self._trials_of(candidate.family)
        if not own:
            return NEW_PAIRING
        leader = max(own, key=lambda trial: best_throughput([trial], slo))
        found = best.bottleneck if (best := leader.best(slo)) else None
        way = {"prefill": 1, "decode": -1}.get(found.stage, 0) if found else 0

        def is_beyond(other: Candidate) -> bool:
            return (other.ratio - leader.candidate.ratio) * way > 0

        is_new_ground = is_beyond(candidate) and not any(is_beyond(x.candidate) for x in own)
        return TOWARD_THE_BOTTLENECK if is_new_ground else 1

    @cached_property
    def _scores(self) -> dict[Family, float]:
        """The most that each family is known or predicted to give, where that is anything."""
        found = {
            family: max(
                [best_throughput(self._trials_of(family), self._space.slo)]
                + [each.throughput for each in predictions]
            )
            for family, predictions in self._predictions.items()
        }
        return {family: score for family, score in found.items() if score}

    @cached_property
    def _effects(self) -> Effects:
        return Effects(self._space.families)


def _smallest(family: Family, why: str) -> Proposal:
    return Proposal(Candidate(family, (1,) * len(family.shapes)), family.start, why)
