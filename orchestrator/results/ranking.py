"""Ranks runs by the most throughput that each has within an SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from orchestrator.results.comparison.estimates import RatioEstimate, change_of
from orchestrator.results.load_level import LoadLevel, load_levels_of
from orchestrator.results.runs import Run, Section
from orchestrator.spec.schema.slo import Slo


@dataclass(frozen=True)
class Standing:
    """A run's best load within the SLO or, if it has none, the load that came nearest."""

    name: str
    run: Run
    level: LoadLevel
    slo: Slo | None

    @classmethod
    def of(cls, name: str, run: Run, slo: Slo | None) -> "Standing":
        loads = load_levels_of(run.points)
        if within := [load for load in loads if load.meets(slo)]:
            return cls(name, run, max(within, key=attrgetter("throughput")), slo)
        return cls(name, run, min(loads, key=lambda x: (x.strain(slo), not x.is_valid)), slo)

    @property
    def meets_slo(self) -> bool:
        is_accurate = not self.run.accuracy or self.run.accuracy.passed
        return is_accurate and self.level.meets(self.slo)

    @property
    def gpus(self) -> int | None:
        return self.level.repeats[0].gpu_count or None

    @property
    def doubts(self) -> list[str]:
        unverified = (point for point in self.level.repeats if point.verdict == "unverified")
        return [reason for point in unverified for reason in point.reasons]

    @property
    def bottleneck(self) -> str:
        if not (found := self.level.bottleneck) or found.stage in ("none", "unknown"):
            return found.stage if found else "unknown"
        return f"{found.stage}: {found.cause}"

    @property
    def held_by(self) -> str:
        """Says why it has no more throughput within the SLO, as far as its points show that."""
        if self.run.accuracy and not self.run.accuracy.passed:
            return "it failed its accuracy gate"
        if not self.meets_slo:
            return self._miss(self.level)
        loads = load_levels_of(self.run.points)
        if not (heavier := loads[loads.index(self.level) + 1 :]):
            return "no heavier load was measured"
        if heavier[0].meets(self.slo):
            return f"at {heavier[0].label} the throughput is no higher"
        return self._miss(heavier[0])

    def _miss(self, load: LoadLevel) -> str:
        if invalid := [point for point in load.repeats if point.verdict == "invalid"]:
            return f"at {load.label} it is invalid: {'; '.join(invalid[0].reasons)}"
        if not (self.slo and all(point.sustained for point in load.repeats)):
            return f"at {load.label} the rate is not sustained"
        limit = load.tightest(self.slo)
        return f"at {load.label}, {limit.describe_result(load.latency(limit))}"

    def as_json(self) -> dict[str, Any]:
        point, throughput = self.level.repeats[0], self.level.throughput
        return {
            "name": self.name,
            "meets_slo": self.meets_slo,
            "verdict": self.level.verdict,
            "gpus": self.gpus,
            "concurrency": self.level.concurrency,
            "request_rate": point.request_rate,
            "repeats": len(self.level.repeats),
            "tput_per_gpu": throughput if self.gpus and self.level.is_valid else None,
            "interactivity": self.level.interactivity if self.level.is_valid else None,
            "bottleneck": self.level.bottleneck,
            "held_by": self.held_by,
            "simulated": point.simulated,
        }


@dataclass(frozen=True)
class Ranking:
    """It has runs of one model, workload and SLO. The best is first."""

    section: Section
    slo: Slo | None
    standings: list[Standing]

    @property
    def winner(self) -> Standing | None:
        return self.standings[0] if self.standings[0].meets_slo else None

    @property
    def title(self) -> str:
        within = f"with {self.slo}" if self.slo else "with no SLO"
        return f"{self.section.title}, {within}"

    @property
    def lead(self) -> RatioEstimate | None:
        """The winner's throughput against that of the next, if that meets the SLO too."""
        within = [standing for standing in self.standings if standing.meets_slo]
        if len(within) < 2:
            return None
        best, second = (
            standing.level.by_launch(attrgetter("throughput")) for standing in within[:2]
        )
        return RatioEstimate(second, best)

    @property
    def is_clear(self) -> bool | None:
        """Whether the lead is beyond the noise. It is None where that cannot be told."""
        interval = self.lead.interval() if self.lead else None
        return interval.low > 0 if interval else None

    @property
    def conclusion(self) -> str:
        first = self.standings[0]
        if not self.winner:
            found = first.level.bottleneck
            is_known = found and found.stage not in ("none", "unknown")
            limit = f" There {found.headline}. {found.evidence}" if found and is_known else ""
            if math.isinf(first.level.strain(self.slo)):
                return f"Nothing can be ranked. For {first.name}, {first.held_by}.{limit}"
            return f"Nothing meets the SLO. The nearest is {first.name}: {first.held_by}.{limit}"
        unit = "tokens/s a GPU" if first.gpus else "tokens/s"
        best = f"{first.name} is best, with {first.level.throughput:,.0f} {unit}"
        limits = self.slo.limits if self.slo else ()
        had = " and ".join(limit.describe_result(first.level.latency(limit)) for limit in limits)
        sentences = (
            f"{best} at concurrency {first.level.label}{f', where {had}' * bool(had)}.",
            *(f"That point is unverified: {doubt}." for doubt in first.doubts[:1]),
            self._about_noise(),
        )
        return " ".join(filter(None, sentences))

    def _about_noise(self) -> str:
        if not (lead := self.lead):
            return "No other meets the SLO." * (len(self.standings) > 1)
        ahead = f"Its lead of {change_of(lead):.1%} over {self.standings[1].name}"
        interval = lead.interval()
        if not interval:
            return f"{ahead} cannot be set against the noise, which takes --repeat 2 or more."
        return (
            f"{ahead} is {'clear of' if self.is_clear else 'within'} the noise between "
            f"{lead.covers} (95% interval {interval.low:+.1%} to {interval.high:+.1%})."
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.section.model,
            "workload": self.section.workload,
            "slo": self.slo and self.slo.model_dump(exclude_none=True),
            "winner": self.winner and self.winner.name,
            "lead": self.lead and change_of(self.lead),
            "is_clear_of_noise": self.is_clear,
            "conclusion": self.conclusion,
            "entries": [each.as_json() for each in self.standings],
        }


def rank(named: Sequence[tuple[str, Run]], slo: Slo | None = None) -> list[Ranking]:
    """`slo` replaces the runs' own. Throughput on another model or workload is another ranking."""
    found: dict[tuple[Section, Slo | None], list[Standing]] = {}
    for name, run in named:
        if run.points:
            limits = slo or run.record.sweep.slo
            found.setdefault((run.section, limits), []).append(Standing.of(name, run, limits))
    return [Ranking(*key, sorted(standings, key=_place)) for key, standings in found.items()]


def _place(standing: Standing) -> tuple[bool, float]:
    load = standing.level
    return (False, -load.throughput) if standing.meets_slo else (True, load.strain(standing.slo))
