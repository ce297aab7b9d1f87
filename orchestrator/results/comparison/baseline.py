"""Chooses which of a name's past runs a new run is compared with."""

import contextlib
from collections.abc import Sequence

from orchestrator.results.comparison.compare import (
    ComparisonOutcome,
    as_sentence,
    compare,
    failures_of,
)
from orchestrator.results.comparison.criteria import Criteria
from orchestrator.results.comparison.gate import INCOMPLETE, Gate
from orchestrator.results.comparison.matching import Sides
from orchestrator.results.comparison.rows import REPEATS_FOR_NOISE
from orchestrator.results.runs import Results
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError


def last_sound_run(word: str, past: Sequence[Results], new: Results) -> Results:
    """Return the last other run that finished with no failure.

    A run that has the new run's name and all of its points is preferred. `past` is oldest first.
    """
    shares_the_word = any(_is_same(results, new) for results in past)
    candidates = [
        results
        for results in reversed(past)
        if _is_sound_for(results, new) and (results.name == new.name or not shares_the_word)
    ]
    if not candidates:
        message = f'no other run of "{word}" has passed, so {new.folder} has no baseline'
        raise InputError.of("not-a-run", message, "`orch runs` lists them.")
    wanted = _places_in(new)
    return max(candidates, key=lambda run: (run.name == new.name, wanted <= _places_in(run)))


def gate_baseline(past: Sequence[Results], new: Results, criteria: Criteria) -> Results | None:
    """Return the last run before `new` that passed the gate, or None if `new` is the first.

    The gate is replayed over the past runs, from the one that the user accepted last or else from
    the first. So the answer does not depend on whether `orch compare` ran on each of those nights.
    `past` is oldest first, and includes `new`.
    """
    position = next(index for index, results in enumerate(past) if _is_same(results, new))
    earlier = [
        results
        for results in past[:position]
        if results.name == new.name and _is_sound_for(results, new) and _are_alike(results, new)
    ]
    nights = [*earlier, new]
    accepted_at = [RunFolder(results.folder).accepted_at or 0 for results in nights]
    start = accepted_at.index(max(accepted_at))
    if nights[start] is new:
        return None
    baseline = earlier[start]
    for night in earlier[start + 1 :]:
        if not _are_alike(baseline, night) or compare(baseline, night, criteria).passes_gate:
            baseline = night
    return baseline


def without_baseline(new: Results, criteria: Criteria) -> ComparisonOutcome:
    """Return the gate's outcome for a first or an accepted run, which becomes the baseline."""
    notes = []
    if not new.passed:
        gate = Gate(False, INCOMPLETE, faults_of(new))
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
                f"against it. Measure with --repeat {REPEATS_FOR_NOISE} and --accept that run, "
                "or give --noise"
            )
    return ComparisonOutcome(
        None, str(new.folder), new.simulated, criteria.general_band, gate, notes=notes
    )


def faults_of(results: Results) -> list[str]:
    """Say why a run that has not passed cannot be a baseline."""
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


def _is_sound_for(candidate: Results, new: Results) -> bool:
    """Whether the candidate passed, is simulated only if `new` is, and shares no run with it."""
    own_folders = {run.folder.resolve() for run in new.runs}
    is_another = own_folders.isdisjoint(run.folder.resolve() for run in candidate.runs)
    return candidate.passed and candidate.simulated == new.simulated and is_another


def _are_alike(a: Results, b: Results) -> bool:
    with contextlib.suppress(InputError):
        Sides(a, b).require_comparable()
        return True
    return False


def _places_in(results: Results) -> set[tuple[float, ...]]:
    return {(p.isl, p.osl, p.max_concurrency, p.slot.rate) for p in results.points}
