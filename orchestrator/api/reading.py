"""Reads the folders of runs. The heavier libraries are imported only where they are needed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.api.arguments import AnyPath, OnEvent, as_path
from orchestrator.api.history import paths_of
from orchestrator.progress.reporter import Reporter
from orchestrator.results import ranking
from orchestrator.results.comparison.criteria import Criteria, PerMetric
from orchestrator.results.export import exported_files, is_exportable
from orchestrator.results.other_tools import align_workloads, read_other_tools_results
from orchestrator.results.ranking import Ranking
from orchestrator.results.runs import (
    Results,
    Run,
    distinct_runs,
    labels_of,
    read_results,
    read_run,
    require_results,
)
from orchestrator.results.store.files import write_file
from orchestrator.results.store.ownership import refuse_to_replace
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.overrides import Override, option_override, override_section
from orchestrator.spec.schema.slo import Slo
from orchestrator.spec.schema.sweep import Sweep

SloArgument = (
    str | Mapping[str, object] | None
)  # It is written as in a topology, and replaces the runs' own.


def load_run(folder: AnyPath) -> Run:
    return read_run(RunFolder(Path(folder)))


def load_results(folder: AnyPath) -> Results:
    """Reads every run in the folder or below it. There may be none."""
    return read_results(Path(folder))


def rank(*folders: AnyPath, slo: SloArgument = None) -> list[Ranking]:
    """Ranks the runs in these folders. There is a ranking for each model and workload."""
    paths = [path for given in folders for path in paths_of(given)]
    sides = [read_other_tools_results(path) or read_results(path) for path in paths]
    runs = distinct_runs(run for side in align_workloads(sides) for run in side.runs)
    return ranking.rank(list(zip(labels_of(runs), runs, strict=True)), _limits(slo))


def _limits(slo: SloArgument) -> Slo | None:
    if isinstance(slo, str):
        return override_section("sweep", Sweep(), [option_override("--slo", "sweep.slo", slo)]).slo
    return override_section("sweep", Sweep(), [Override.of("sweep.slo", slo).node]).slo


def report(
    *folders: AnyPath,
    out: AnyPath | None = None,
    metrics: Sequence[str] = (),
    band: PerMetric = None,
    noise: PerMetric = None,
    slo: SloArgument = None,
) -> Path:
    """Writes one HTML file, and gives its path. `out` is that file, or a folder for it."""
    from orchestrator.results.report.page import render_report

    paths = [path for given in folders for path in paths_of(given)]
    path = as_path(out) or (paths[0] if not paths[1:] and paths[0].is_dir() else Path())
    if not out or path.is_dir() or not path.suffix:
        path = RunFolder(path).report
    page = render_report(paths, Criteria.checked(metrics, band, noise), _limits(slo))
    refuse_to_replace([path])
    write_file(path, page.encode(errors="replace"))
    return path


def export(
    folder: AnyPath, *, out: AnyPath | None = None, on_event: OnEvent | None = None
) -> list[Path]:
    """Writes the points as InferenceX's raw and aggregated JSON, and as CSV. Gives the paths."""
    reporter, results = Reporter(on_event), require_results(Path(folder))
    points = results.points
    if not points and not results.has_accuracy:
        raise InputError.of("no-points", f"{folder} has no points", "Finish it with --resume.")
    if left := sum(not is_exportable(point) for point in points):
        reporter.say(
            "Only in the CSV, for being invalid, a replay or of a dataset: "
            f"{left} of {len(points)} points."
        )
    if not all(run.plan for run in results.runs if run.points):
        reporter.say(
            "There is no aggregate for a server that orch did not start: its layout is not known."
        )
    to = as_path(out) or results.folder / "export"
    files = {to / name: data for name, data in exported_files(results.runs).items()}
    refuse_to_replace(files)
    for path, data in files.items():
        write_file(path, data)
    return list(files)
