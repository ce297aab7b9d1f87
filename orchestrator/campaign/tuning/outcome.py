"""Reads the folder of `orch tune` back, as the API returns it and the command prints it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.campaign.tuning.space import MAX_NAME_LENGTH
from orchestrator.results.load_level import LoadLevel, load_levels_of, pareto_front
from orchestrator.results.ranking import Ranking, Standing, rank
from orchestrator.results.runs import Results, read_results
from orchestrator.results.schema.records import TuneRecord
from orchestrator.results.store.run_folder import RunFolder


@dataclass(frozen=True)
class Best:
    """The winner of an `orch tune` search: its worker counts, best concurrency and throughput."""

    name: str
    topology: Path  # the best.yaml that deploys it
    prefill_workers: int | None  # The two counts are None for an aggregated server.
    decode_workers: int | None
    gpus: int
    concurrency: int
    tput_per_gpu: float


@dataclass(frozen=True)
class Tuning:
    """The results of an `orch tune` search for the best throughput per GPU, finished or not."""

    results: Results
    record: TuneRecord
    ranking: Ranking | None  # None if nothing was measured

    @classmethod
    def read(cls, path: Path) -> Self:
        results = read_results(path)
        rankings = rank([(run.name, run) for run in results.runs])
        record = RunFolder(path).read_tuning() or TuneRecord()
        return cls(results, record, rankings[0] if rankings else None)

    @property
    def winner(self) -> Standing | None:
        """The first row of the ranking, or None if no layout meets the SLO."""
        return self.ranking.winner if self.ranking else None

    @property
    def best(self) -> Best | None:
        """The winning layout, or None if no layout meets the SLO."""
        winner = self.winner
        if not (winner and winner.gpus):
            return None
        return Best(
            name=winner.name,
            topology=RunFolder(self.results.folder).best.absolute(),
            prefill_workers=_count_workers(winner, "prefill"),
            decode_workers=_count_workers(winner, "decode"),
            gpus=winner.gpus,
            concurrency=winner.level.concurrency,
            tput_per_gpu=winner.level.throughput,
        )

    @property
    def missing(self) -> dict[str, str]:
        """Why each layout that could change the answer was not measured, by the layout's name."""
        return self.record.missing

    @property
    def benchmark_only(self) -> list[str]:
        """The winner's settings that make its generated text meaningless."""
        plan = self.winner.run.plan if self.winner else None
        return list(plan.benchmark_only) if plan else []

    @property
    def front(self) -> list[tuple[str, LoadLevel]]:
        """The measurements that no other beats on both tokens/s per user and throughput.

        Each item is a layout's name, and its repeats at one concurrency or request rate.
        Every valid measurement competes, whether or not it meets the SLO.
        """
        return pareto_front(
            (run.name, level)
            for run in self.results.runs
            for level in load_levels_of(run.points)
            if level.is_valid
        )

    @property
    def loads(self) -> int:
        """How many times a worker loaded the model, over the whole search."""
        return sum(trial.loads for trial in self.record.trials)

    @property
    def trials(self) -> list[dict[str, Any]]:
        """A JSON object for each layout that was measured, in the order of their launches."""
        standings = self.ranking.standings if self.ranking else []
        by_name = {standing.name: standing for standing in standings}
        documents = []
        for trial in self.record.trials:
            standing = by_name.get(trial.name[-MAX_NAME_LENGTH:])
            if standing:
                documents.append(
                    standing.as_json()
                    | {
                        "prefill_workers": _count_workers(standing, "prefill"),
                        "decode_workers": _count_workers(standing, "decode"),
                        "out": str(standing.run.folder.absolute()),
                        "loads": trial.loads,
                        "predicted_tput_per_gpu": trial.predicted,
                    }
                )
        return documents

    def __fspath__(self) -> str:
        return str(self.results.folder)


def _count_workers(standing: Standing, role: str) -> int | None:
    """Return how many workers of a role a run had, or None if it lacked that role."""
    groups = standing.run.plan.groups if standing.run.plan else ()
    return next((group.workers for group in groups if group.role == role), None)
