"""The runs in a folder, read back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from orchestrator.results import Accuracy, Point, RunRecord
from orchestrator.results.search import LoadSearch, missing_slots, search_concurrency
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.results.verdict import PROFILED
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.sweep import Tag


class Section(NamedTuple):
    """Runs share a ranking, charts and a Pareto front if all of this is equal."""

    simulated: bool
    model: str
    isl: int
    osl: int
    has_gpus: bool
    is_replay: bool
    has_rates: bool
    workload: str  # in words
    digest: str  # of a dataset or a trace, as two files may have one name

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.model, self.workload)))


@dataclass(frozen=True)
class Run:
    """One sweep of one deployment."""

    folder: Path
    entry: str  # its path below the folder that was named; empty for that folder itself
    record: RunRecord
    points: list[Point]
    accuracy: Accuracy | None
    axes: dict[str, str] = field(default_factory=dict)  # its variant and its place in the matrix
    tool: str = ""  # that measured it, unless orch did

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def plan(self) -> Plan | None:
        return self.record.plan

    @property
    def simulated(self) -> bool:
        return self.record.simulated or any(point.simulated for point in self.points)

    @property
    def section(self) -> Section:
        sweep = self.record.sweep
        keys = sweep.values_tagged(Tag.WORKLOAD)
        isl, osl = keys.get("isl", 0), keys.get("osl", 0) * (not sweep.dataset)
        return Section(
            simulated=self.simulated,
            model=self.model,
            isl=isl,
            osl=osl,
            has_gpus=bool(self.plan) or any(point.gpus for point in self.points),
            is_replay=bool(sweep.trace),
            has_rates=bool(sweep.rates),
            workload=sweep.description,
            digest=next((p.dataset_digest or p.trace_digest or "" for p in self.points), ""),
        )

    @property
    def model(self) -> str:
        """A checkpoint goes by its last name, since two sites keep it in different folders."""
        path = PurePosixPath(self.plan.model.name if self.plan else self.record.model)
        folder = path.parents[1] if path.parent.name == "snapshots" else path  # in the hub's cache
        return folder.name.rpartition("--")[2]

    @property
    def began(self) -> datetime | None:
        """When its first point was measured, in this machine's time zone."""
        times = (point.benchmark_start_time_unix for point in self.points)
        first = min(filter(None, times), default=None)
        return datetime.fromtimestamp(first).astimezone() if first else None

    @property
    def search(self) -> LoadSearch | None:
        sweep = self.record.sweep
        return (
            search_concurrency(sweep.find, sweep.concurrency, self.points)
            if sweep.find and self.points
            else None
        )

    @property
    def found(self) -> int | None:
        """The highest concurrency that met the limits of `find`."""
        return self.search.highest_met if self.search else None

    @property
    def has_failed(self) -> bool:
        """Whether a point is invalid, or an accuracy gate or a search has failed."""
        is_invalid = any(point.verdict == "invalid" for point in self.points)
        is_inaccurate = self.accuracy and not self.accuracy.passed
        return bool(is_invalid or is_inaccurate or (self.search and not self.found))

    @property
    def passed(self) -> bool:
        """Whether it finished, and nothing failed."""
        is_finished = self.is_only_an_evaluation or not missing_slots(
            self.record.sweep, self.points
        )
        return is_finished and not self.has_failed

    @property
    def is_only_an_evaluation(self) -> bool:
        """Whether `orch eval` made it. `orch run --eval` also has no points if it stops early."""
        return bool(self.accuracy) and not self.points and not RunFolder(self.folder).is_of_run

    @property
    def is_profile(self) -> bool:
        # Older releases marked only the profile's point, and not its record.
        was_profiled = any(PROFILED in point.reason_codes for point in self.points)
        return self.record.is_profile or was_profiled

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class Results:
    """All that is in a folder: one run, a suite's, or any others below it."""

    folder: Path
    name: str
    is_suite: bool
    runs: list[Run]  # a suite's are in the order of its file
    failures: dict[str, str]  # why each of a suite's entries failed

    @property
    def points(self) -> list[Point]:
        return [point for run in self.runs for point in run.points]

    @property
    def simulated(self) -> bool:
        return any(run.simulated for run in self.runs)

    @property
    def tags(self) -> set[str]:
        return {tag for run in self.runs for tag in run.record.sweep.tags}

    @property
    def has_accuracy(self) -> bool:
        return any(run.accuracy for run in self.runs)

    @property
    def is_measurement(self) -> bool:
        """Whether it is a sweep, an evaluation or a suite, and not a profile or a search."""
        is_profile = any(run.is_profile for run in self.runs)
        return not is_profile and not RunFolder(self.folder).is_in_search

    @property
    def passed(self) -> bool:
        suite = RunFolder(self.folder).read_suite()
        have_all_run = len(self.runs) >= (len(suite.entries) if suite else 1)
        return have_all_run and not self.failures and all(run.passed for run in self.runs)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def report(self) -> Path | None:
        return path if (path := RunFolder(self.folder).report).exists() else None

    @property
    def variants(self) -> list[Path]:
        """The folders of a suite's two variants, if it has two and both have run."""
        sides = sides_to_compare([self.folder])
        return sides if all(RunFolder(side).runs() for side in sides) else []


def read_run(folder: RunFolder, entry: str = "") -> Run:
    return Run(folder.path, entry, folder.read_run(), folder.read_points(), folder.read_accuracy())


def read_results(path: Path) -> Results:
    """Reads every run in or below the folder. Unlike `require_results`, it allows none."""
    root = RunFolder(path)
    suite = root.read_suite()
    entries = {root.entry(entry).path: entry for entry in (suite.entries if suite else ())}
    order = {folder: number for number, folder in enumerate(entries)}
    runs = [
        replace(
            read_run(folder, "/".join(folder.path.relative_to(path).parts)),
            axes=_axes_in(entries.get(folder.path, ())),
        )
        for folder in sorted(root.runs(), key=lambda folder: order.get(folder.path, len(order)))
    ]
    name = suite.name if suite else runs[0].name if root.has_run else str(path)
    return Results(path, name, bool(suite), runs, _failures_in(path))


def _axes_in(entry: Sequence[str]) -> dict[str, str]:
    parts = (part.partition("=") for part in entry)
    pairs = [(key, value) if equals else ("variant", key) for key, equals, value in parts]
    return dict(pairs)


def require_results(path: Path) -> Results:
    if (results := read_results(path)).runs:
        return results
    for entry, why in results.failures.items():
        raise InputError.of("not-a-run", f"{path} has no results, since {entry} failed", why)
    remedy = "Name the folder that `orch sweep` or `orch run` printed, or one that holds such."
    raise InputError.of("not-a-run", f"{path} has no run.json, in it or below it", remedy)


def _failures_in(path: Path) -> dict[str, str]:
    """The path may be a suite's folder, or that of one variant."""
    real = path.resolve()
    for suite in map(RunFolder, (real, real.parent)):
        if record := suite.read_suite():
            inside = (e for e in record.entries if suite.entry(e).path.is_relative_to(real))
            return {x: record.failures[x] for x in map("/".join, inside) if x in record.failures}
    return {}


def sides_to_compare(paths: Sequence[Path]) -> list[Path]:
    """Gives the two that were named, or the two variants of one suite, or else nothing."""
    if len(paths) != 1:
        return list(paths) if len(paths) == 2 else []
    folder = RunFolder(paths[0])
    suite = folder.read_suite()
    variants = dict.fromkeys(entry[0] for entry in (suite.entries if suite else ()))
    return [folder.entry([name]).path for name in variants] if len(variants) == 2 else []


def distinct_runs(runs: Iterable[Run]) -> list[Run]:
    """A run may have been named twice, alone and in its suite. One file may have many."""
    found = {(run.folder.resolve(), run.tool and (run.name, run.section)): run for run in runs}
    return list(found.values())


def labels_of(runs: Sequence[Run]) -> list[str]:
    """A run goes by its name, or by its folder if another has that name."""
    counts = Counter(run.name for run in runs)
    return [run.name if run.tool or counts[run.name] == 1 else str(run.folder) for run in runs]
