"""Compares two runs, and keeps the baseline of a nightly gate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.api.arguments import AnyPath
from orchestrator.api.history import is_name_or_tag, measurements_called, require_no_later_failure
from orchestrator.results.comparison.baseline import (
    faults_of,
    gate_baseline,
    last_sound_run,
    without_baseline,
)
from orchestrator.results.comparison.compare import ComparisonOutcome
from orchestrator.results.comparison.compare import compare as compare_results
from orchestrator.results.comparison.criteria import Criteria, PerMetric
from orchestrator.results.history import newest_results
from orchestrator.results.other_tools import read_any_results
from orchestrator.results.runs import Results, sides_to_compare
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError


def compare(
    a: AnyPath,
    b: AnyPath | None = None,
    *,
    metrics: Sequence[str] = (),
    band: PerMetric = None,
    noise: PerMetric = None,
    gate: bool = False,
) -> ComparisonOutcome:
    """Judge B against A. Without B, A is a suite of two variants, or a name or tag of past runs.

    With `gate`, a name's last run is judged against the last run that passed the gate, and not
    against the run before it.
    """
    criteria = Criteria.checked(metrics, band, noise)
    if not b and not is_name_or_tag(a):
        a, b = _variants_of(Path(a))
    new = _results_of(b or a, criteria)
    if not is_name_or_tag(a):
        return compare_results(read_any_results(Path(a)), new, criteria)

    past = measurements_called(str(a))
    is_one_of_them = any(results.folder.resolve() == new.folder.resolve() for results in past)
    if gate and is_one_of_them:
        baseline = gate_baseline(past, new, criteria)
    else:
        baseline = last_sound_run(str(a), past, new)
    outcome = (
        compare_results(baseline, new, criteria) if baseline else without_baseline(new, criteria)
    )
    has_own_evaluations = any(not results.points for results in past if results.has_accuracy)
    if has_own_evaluations and not new.has_accuracy and criteria.includes_accuracy:
        note = "the scores of `orch eval` are in other folders. Compare them with --metric accuracy"
        return replace(outcome, notes=[*outcome.notes, note])
    return outcome


def accept(run: AnyPath, *, metrics: Sequence[str] = ()) -> Path:
    """Make a run the baseline of its name's gate, and return its folder.

    `run` is a folder, or a name or tag that stands for its last run.
    """
    results = _results_of(run, Criteria.checked(metrics, None, None))
    folder = RunFolder(results.folder)
    if not results.is_measurement or not (folder.has_run or results.is_suite):
        message = f"{results.folder} is not the folder of one sweep, evaluation or suite"
        raise InputError.of("not-a-run", message, "`orch runs` lists them.")
    if not results.passed:
        message = f"{results.folder} cannot be a baseline. {' '.join(faults_of(results))}"
        raise InputError.of("not-a-run", message, "Finish it with --resume, or accept another.")
    folder.accept()
    return results.folder


def _variants_of(suite: Path) -> list[Path]:
    sides = sides_to_compare([suite])
    if not sides:
        message = f"{suite} is not the folder of a suite with two variants"
        raise InputError.of("not-a-run", message, "Name both sides: orch compare A B.")
    return sides


def _results_of(given: AnyPath, criteria: Criteria) -> Results:
    """Read a folder or a file, or the last run that has this name or tag."""
    if not is_name_or_tag(given):
        return read_any_results(Path(given))
    last = newest_results(
        measurements_called(str(given)), for_accuracy=not criteria.includes_points
    )
    require_no_later_failure(last)
    return last
