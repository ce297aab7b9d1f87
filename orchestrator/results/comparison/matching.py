"""Matches the points of A with those of B, and finds the settings in which their runs differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from orchestrator.compiler.differences import launch_differences, observing_section
from orchestrator.results.runs import Results, Run
from orchestrator.results.schema.point import Point, Slot
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.plan.difference import Difference, Sections, section_differences
from orchestrator.spec.schema.sweep import Tag

_MOST_LISTED = 4


class PointKey(NamedTuple):
    """The lengths and the load level that points of A and of B must share to be compared."""

    entry: str  # The run's subfolder in its suite. It is "" unless a side has several deployments.
    isl: int
    osl: int
    concurrency: int
    request_rate: float = 0  # It is 0 unless the sweep has several rates.

    @classmethod
    def of(cls, point: Point, entry: str = "") -> Self:
        return cls(entry, point.isl, point.osl, point.max_concurrency, point.slot.rate)

    def __str__(self) -> str:
        workload = f"{self.isl}/{self.osl}" if self.isl else "own data"
        level = Slot(self.concurrency, self.request_rate, repeat=1).load_level
        return f"{self.entry} {workload} at {level}".strip()

    @property
    def in_words(self) -> str:
        """The point's name in a sentence, such as "1024/128 at concurrency 64"."""
        workload, _, level = str(self).rpartition(" at ")
        return f"{workload} at concurrency {level}"


class Repeat(NamedTuple):
    """One measurement of a point, with the run that it belongs to."""

    run: Run
    point: Point


class Match(NamedTuple):
    """A's and B's measurements of the same workload at the same load level."""

    key: PointKey
    a: list[Repeat]
    b: list[Repeat]

    @property
    def both(self) -> list[Repeat]:
        return [*self.a, *self.b]


@dataclass(frozen=True)
class Sides:
    """The two sets of results that are compared, with their points grouped for pairing."""

    a: Results
    b: Results

    @cached_property
    def by_entry(self) -> bool:
        """Whether the runs of A and B must be paired by the names of their subfolders.

        That is so if either side measured one point on several different deployments, as a suite
        does.
        """
        for side in (self.a, self.b):
            by_key = _points_by_key(side, by_entry=False).values()
            groups = [[repeat.run for repeat in repeats] for repeats in by_key]
            groups.append([run for run in side.runs if run.accuracy and not run.points])
            if any(_has_several_deployments(runs) for runs in groups if runs):
                return True
        return False

    @cached_property
    def points_a(self) -> dict[PointKey, list[Repeat]]:
        return _points_by_key(self.a, self.by_entry)

    @cached_property
    def points_b(self) -> dict[PointKey, list[Repeat]]:
        return _points_by_key(self.b, self.by_entry)

    @cached_property
    def matches(self) -> list[Match]:
        """The measurements of each workload and load level that both sides have."""
        shared = sorted(self.points_a.keys() & self.points_b.keys())
        return [Match(key, self.points_a[key], self.points_b[key]) for key in shared]

    def evaluated_runs(self, side: Results) -> dict[tuple[str, str, str], list[Run]]:
        """Return the runs that have an accuracy score, by (subfolder, task, lm-eval metric).

        The subfolder is "" unless the comparison pairs its runs by subfolder.
        """
        runs: dict[tuple[str, str, str], list[Run]] = {}
        for run in side.runs:
            if run.accuracy:
                entry = run.entry if self.by_entry else ""
                runs.setdefault((entry, run.accuracy.task, run.accuracy.metric), []).append(run)
        return runs

    def require_comparable(self) -> None:
        """Raise InputError if A and B have nothing in common, or measured different workloads."""
        runs = [*self.a.runs, *self.b.runs]
        if len({run.simulated for run in runs if run.points or run.accuracy}) > 1:
            message = "simulated and real points cannot be compared"
            raise InputError.of(
                "unlike-runs", message, "Name two simulated runs, or two real ones."
            )
        for match in self.matches:
            _require_same_workload(match)
        shared_tasks = self.evaluated_runs(self.a).keys() & self.evaluated_runs(self.b).keys()
        has_only_scores = not (self.points_a and self.points_b)
        if self.matches or (shared_tasks and has_only_scores):
            return
        message = (
            f"the two runs have no point in common: {self.a.folder} has "
            f"{list_points(list(self.points_a))}; {self.b.folder} has "
            f"{list_points(list(self.points_b))}"
        )
        remedy = "Name two runs with the same lengths and concurrencies."
        if self.by_entry and any(run.tool for run in runs):
            remedy = (
                "Name results with one deployment on each side. `orch report` can show any "
                "number of deployments."
            )
        raise InputError.of("unlike-runs", message, remedy)


def list_points(keys: Sequence[PointKey]) -> str:
    """Name the first few of these points for a message, and say how many more there are."""
    text = ", ".join(key.in_words for key in keys[:_MOST_LISTED]) or "none"
    others = len(keys) - _MOST_LISTED
    return f"{text} and {others} more" if others > 0 else text


def setting_differences(a: Run, b: Run) -> list[Difference]:
    """List the settings in which two runs differ: those of the servers, then those of the sweep."""
    return [*_server_differences(a, b), *_method_differences(a, b)]


def _points_by_key(side: Results, by_entry: bool) -> dict[PointKey, list[Repeat]]:
    by_key: dict[PointKey, list[Repeat]] = {}
    for run in side.runs:
        entry = run.entry if by_entry else ""
        for point in run.points:
            repeats = by_key.setdefault(PointKey.of(point, entry), [])
            is_a_copy = any(point == earlier.point for earlier in repeats)
            if not is_a_copy:
                repeats.append(Repeat(run, point))
    return by_key


def _has_several_deployments(runs: Sequence[Run]) -> bool:
    """Return whether these runs measured different servers, and so are not mere repeats."""
    first, *others = {run.entry: run for run in runs}.values()
    return any(other.tool or _server_differences(first, other) for other in others)


def _server_differences(a: Run, b: Run) -> list[Difference]:
    """List what differs between two runs' servers.

    Servers that orch did not start have no plan, so their URLs and models are compared instead.
    """

    def settings_of(run: Run) -> Sections:
        if a.tool or b.tool:
            labels = {"name": run.name, "model": run.model, "measured by": run.tool or "orch"}
            return {"deployment": labels}
        address = {} if a.plan and b.plan else {"url": run.record.url, "model": run.record.model}
        software = {name: version for name, version in run.record.software.items() if version}
        # MTP turns the chat template on, so the template belongs to a variant, not to the method.
        template = {"chat_template": str(bool(run.record.sweep.chat_template))}
        return {"deployment": address | software, "sweep": template}

    launches = launch_differences(a.plan, b.plan) if a.plan and b.plan else []
    return [*launches, *section_differences(settings_of(a), settings_of(b))]


def _method_differences(a: Run, b: Run) -> list[Difference]:
    """List what differs in how two runs were measured, such as their warm-ups."""
    if a.tool or b.tool:
        return []

    def settings_of(run: Run) -> Sections:
        method = run.record.sweep.values_tagged(Tag.METHOD | Tag.CLIENT)
        del method["chat_template"]
        sweep = {"sweep": {key: str(value) for key, value in method.items() if value is not None}}
        return sweep | (observing_section(run.plan) if run.plan and a.plan and b.plan else {})

    return section_differences(settings_of(a), settings_of(b))


def _require_same_workload(match: Match) -> None:
    # Another tool's file says too little about its workload to be refused for it.
    workloads = [_workload_of(repeat) for repeat in match.both if not repeat.run.tool]
    if not workloads:
        return
    for key in workloads[0]:
        values = dict.fromkeys(str(workload.get(key)) for workload in workloads)
        if len(values) > 1:
            message = (
                f"the workloads differ: for {match.key.in_words}, {key} is {' and '.join(values)}"
            )
            raise InputError.of("unlike-runs", message, "Measure both with the same sweep.")


def _workload_of(repeat: Repeat) -> dict[str, object]:
    """Return the settings that define the requests which a point really sent.

    A dataset or a trace is identified by the digest of its contents, not by its path. The number
    of requests is the point's own, since the sweep may have left it to a default.
    """
    point = repeat.point
    workload = repeat.run.record.sweep.values_tagged(Tag.WORKLOAD)
    if point.trace:
        return workload | {"trace": None, "trace_digest": point.trace_digest}
    if point.dataset:
        workload["dataset"] = point.dataset_digest
    return workload | {"num_prompts": point.num_prompts, "request_rate": point.request_rate}
