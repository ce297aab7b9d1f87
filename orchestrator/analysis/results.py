"""The runs in a folder, read for comparing and reporting."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.diagnostics import InputError
from orchestrator.store.runs import Point, Run, RunFolder


@dataclass(frozen=True)
class Result:
    folder: Path
    entry: str  # its path below the folder that was named; empty for that folder itself
    run: Run
    points: list[Point]
    accuracy: dict[str, Any] | None


@dataclass(frozen=True)
class Side:
    name: str
    results: list[Result]
    failures: dict[str, str]  # of a suite's entries


def results_in(path: Path) -> list[Result]:
    """A suite's are in the order of its file."""
    root = RunFolder(path)
    entries = record.entries if (record := root.read_suite()) else []
    order = {root.entry(entry).path: number for number, entry in enumerate(entries)}
    return [
        Result(
            folder.path,
            "/".join(folder.path.relative_to(path).parts),
            folder.read_run(),
            folder.read_points(),
            folder.read_eval(),
        )
        for folder in sorted(root.runs(), key=lambda run: order.get(run.path, len(order)))
    ]


def read_side(path: Path) -> Side:
    failures = _failures_in(path)
    if results := results_in(path):
        return Side(str(path), results, failures)
    for entry, why in failures.items():
        raise InputError.of("not-a-run", f"{path} has no results, since {entry} failed", why)
    remedy = "Name the folder that `orch sweep` or `orch run` printed, or one that holds such."
    raise InputError.of("not-a-run", f"{path} has no run.json, in it or below it", remedy)


def _failures_in(path: Path) -> dict[str, str]:
    """It may be a suite's folder, or that of one variant."""
    real = path.resolve()
    for suite in map(RunFolder, (real, real.parent)):
        if record := suite.read_suite():
            inside = (e for e in record.entries if suite.entry(e).path.is_relative_to(real))
            return {x: record.failures[x] for x in map("/".join, inside) if x in record.failures}
    return {}


def two_sides(paths: Sequence[Path]) -> list[Path]:
    """The two that were named, or the two variants of one suite in its file's order, or none."""
    if len(paths) != 1:
        return list(paths) if len(paths) == 2 else []
    folder = RunFolder(paths[0])
    heads = dict.fromkeys(record.heads if (record := folder.read_suite()) else ())
    return [folder.entry([head]).path for head in heads] if len(heads) == 2 else []
