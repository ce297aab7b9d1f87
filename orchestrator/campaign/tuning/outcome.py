"""The folder of a search, read back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.results.load_level import LoadLevel, load_levels_of, pareto_front
from orchestrator.results.ranking import Ranking, Standing, rank
from orchestrator.results.runs import Results, read_results
from orchestrator.results.schema.records import TuneRecord
from orchestrator.results.store.run_folder import RunFolder


@dataclass(frozen=True)
class Best:
    """A count is None for a role that it does not have."""

    name: str
    topology: Path
    prefill_workers: int | None
    decode_workers: int | None
    gpus: int
    concurrency: int
    tput_per_gpu: float


@dataclass(frozen=True)
class Tuning:
    results: Results
    record: TuneRecord
    ranking: Ranking | None  # It is None if nothing was measured.

    @classmethod
    def read(cls, path: Path) -> "Tuning":
        results, record = read_results(path), RunFolder(path).read_tuning() or TuneRecord()
        rankings = rank([(run.name, run) for run in results.runs])
        return cls(results, record, next(iter(rankings), None))

    @property
    def best(self) -> Best | None:
        if not (self.ranking and (winner := self.ranking.winner) and winner.gpus):
            return None
        workers, load = _workers(winner), winner.level
        path = RunFolder(self.results.folder).best.absolute()
        prefill, decode = workers.values()
        return Best(
            winner.name, path, prefill, decode, winner.gpus, load.concurrency, load.throughput
        )

    @property
    def missing(self) -> dict[str, str]:
        """By name, why each trial that could change the answer was not measured."""
        return self.record.missing

    @property
    def benchmark_only(self) -> list[str]:
        """The winner's settings that make its text meaningless."""
        winner = self.ranking.winner if self.ranking else None
        return list(winner.run.plan.benchmark_only) if winner and winner.run.plan else []

    @property
    def front(self) -> list[tuple[str, LoadLevel]]:
        """The Pareto front of all that was measured, within the SLO or not."""
        named = (
            (run.name, load) for run in self.results.runs for load in load_levels_of(run.points)
        )
        return pareto_front(pair for pair in named if pair[1].is_valid)

    @property
    def loads(self) -> int:
        return sum(trial.loads for trial in self.record.trials)

    @property
    def trials(self) -> list[dict[str, Any]]:
        """It has one for each layout that was measured, in the order of their launches."""
        standings = {each.name: each for each in (self.ranking.standings if self.ranking else ())}
        return [
            standing.as_json()
            | _workers(standing)
            | {"out": str(standing.run.folder.absolute()), "loads": trial.loads}
            | {"predicted_tput_per_gpu": trial.predicted}
            for trial in self.record.trials
            if (standing := standings.get(trial.name[-100:]))
        ]

    def __fspath__(self) -> str:
        return str(self.results.folder)


def _workers(standing: Standing) -> dict[str, int | None]:
    plan = standing.run.plan
    counts: dict[str, int] = {g.role: g.workers for g in plan.groups} if plan else {}
    return {f"{role}_workers": counts.get(role) for role in ("prefill", "decode")}
