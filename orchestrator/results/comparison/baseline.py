"""Chooses the past run that a new run is compared with, which is called its baseline."""

from collections.abc import Sequence

from orchestrator.results.comparison.compare import (
    ComparisonOutcome,
    as_sentence,
    compare,
    failures_of,
)
from orchestrator.results.comparison.criteria import Criteria
from orchestrator.results.comparison.gate import INCOMPLETE, Gate
from orchestrator.results.comparison.matching import PointKey, Sides
from orchestrator.results.comparison.rows import REPEATS_FOR_NOISE
from orchestrator.results.runs import Results
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError


def last_passing_run(word: str, past: Sequence[Results], new: Results) -> Results:
    """Return the newest run in `past`, other than `new`, that finished with no failure.

    `past` has the runs whose name or tag is `word`, the oldest first. A run is preferred if it has
    the same name as `new`, and then if it measured all of the same points. Raise InputError if no
    run qualifies.
    """
    # If `word` also matches the new run, it may be a tag that runs of other topologies share.
    must_share_name = any(_is_same(results, new) for results in past)
    candidates = [
        results
        for results in reversed(past)
        if _can_be_baseline(results, new) and (results.name == new.name or not must_share_name)
    ]
    if not candidates:
        message = f'no other run of "{word}" has passed, so {new.folder} has no baseline'
        raise InputError.of("not-a-run", message, "`orch runs` lists the past runs.")
    wanted = _point_keys(new)
    return max(candidates, key=lambda run: (run.name == new.name, wanted <= _point_keys(run)))


def gate_baseline(past: Sequence[Results], new: Results, criteria: Criteria) -> Results | None:
    """Return the last run before `new` that passed the regression gate.

    Return None if `new` is the first run of its kind, or is the run that the user accepted last.

    The gate is applied again to each past run in turn, starting from the one that the user
    accepted last, or else from the first. So the answer does not depend on whether `orch compare`
    was called after each of those runs. `past` has the oldest run first, and includes `new`.
    """
    position = next(index for index, results in enumerate(past) if _is_same(results, new))
    earlier = [
        results
        for results in past[:position]
        if results.name == new.name
        and _can_be_baseline(results, new)
        and _are_comparable(results, new)
    ]
    accepted_at = [RunFolder(results.folder).accepted_at or 0 for results in (*earlier, new)]
    start = accepted_at.index(max(accepted_at))
    if start == len(earlier):
        return None
    baseline = earlier[start]
    for later in earlier[start + 1 :]:
        if not _are_comparable(baseline, later) or compare(baseline, later, criteria).passes_gate:
            baseline = later
    return baseline


def judge_without_baseline(new: Results, criteria: Criteria) -> ComparisonOutcome:
    """Return the gate's outcome for a run that has no earlier run to be compared with.

    The run passes, and becomes the baseline, if it finished with no failure.
    """
    notes = []
    if not new.passed:
        gate = Gate(False, INCOMPLETE, why_not_a_baseline(new))
    elif RunFolder(new.folder).accepted_at:
        gate = Gate(True, f"The gate passes. {new.folder} was accepted as the baseline.")
    else:
        gate = Gate(
            True,
            f"The gate passes. {new.folder} became the baseline, since no earlier run of "
            f"{new.name} has finished the same workload.",
        )
        if new.points and max(point.repeat for point in new.points) < 2 and not criteria.noise:
            notes.append(
                "the baseline has one repeat, which shows no noise, so later runs cannot pass "
                f"against it. Measure with --repeat {REPEATS_FOR_NOISE} and --accept that run, or "
                "pass --noise"
            )
    return ComparisonOutcome(
        None, str(new.folder), new.simulated, criteria.general_band, gate, notes=notes
    )


def why_not_a_baseline(results: Results) -> list[str]:
    """Return a sentence for each thing that went wrong in a run that failed or did not finish."""
    faults = list(failures_of(results))
    for run in results.runs:
        invalid = [point for point in run.points if point.verdict == "invalid"]
        for point in invalid:
            faults.append(f"{point.name} is invalid in {run.folder}: {''.join(point.reasons[:1])}")
        if run.search and not run.found:
            faults.append(f"no concurrency met the limits of --find in {run.folder}")
    return [as_sentence(fault) for fault in faults or [f"{results.folder} did not finish"]]


def _is_same(a: Results, b: Results) -> bool:
    return a.folder.resolve() == b.folder.resolve()


def _can_be_baseline(candidate: Results, new: Results) -> bool:
    """Return whether `candidate` finished with no failure, and shares no run folder with `new`.

    The two must also be both simulated or both real.
    """
    new_folders = {run.folder.resolve() for run in new.runs}
    is_another = new_folders.isdisjoint(run.folder.resolve() for run in candidate.runs)
    return candidate.passed and candidate.simulated == new.simulated and is_another


def _are_comparable(a: Results, b: Results) -> bool:
    try:
        Sides(a, b).require_comparable()
    except InputError:
        return False
    return True


def _point_keys(results: Results) -> set[PointKey]:
    return {PointKey.of(point) for point in results.points}
