"""Finds the trials that a search could not make, and that could change its answer."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from orchestrator.campaign.tuning.choice import Chooser
from orchestrator.campaign.tuning.space import Candidate, Space, Trial


def missing_trials(
    space: Space, room: float, trials: Sequence[Trial], hindered: Collection[Candidate]
) -> dict[str, str]:
    """Say, by name, why each trial that the search would still want was not measured.

    `space` is what the user asked to search, and `room` is the GPUs of the hosts that were free.
    The `hindered` trials met a fault of the cluster, such as a host that could not be reached.
    A layout that cannot run at all, such as one that runs out of memory, leaves no hole.
    """
    working = {trial.candidate.family for trial in trials if _has_measured(trial)}
    unjudged = {
        trial.candidate: trial.setbacks[-1].why
        for trial in trials
        if trial.has_failed and (trial.candidate in hindered or trial.candidate.family in working)
    }
    # Ask what the search would try next if those trials had not failed.
    forgiven = [
        _without_failed_launches(trial) if trial.candidate in unjudged else trial
        for trial in trials
        if trial.candidate not in unjudged or _has_measured(trial)
    ]
    missing = {}
    for proposal in Chooser(space, forgiven).proposals():
        candidate = proposal.candidate
        relatives = [other for other in unjudged if other.family == candidate.family]
        if candidate in unjudged:
            missing[candidate.name] = unjudged[candidate]
        elif candidate.footprint > room:
            missing[candidate.name] = "too few hosts were free and reachable"
        elif relatives:
            missing[relatives[0].name] = unjudged[relatives[0]]
    return missing


def _has_measured(trial: Trial) -> bool:
    return any(load.is_valid for load in trial.loads)


def _without_failed_launches(trial: Trial) -> Trial:
    return replace(trial, setbacks=[setback for setback in trial.setbacks if setback.concurrency])
