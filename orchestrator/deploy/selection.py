"""Which deployment a command is about."""

import contextlib
import os
import shlex

from orchestrator.deploy.allocations import TRANSPORTS
from orchestrator.deploy.live import Controller
from orchestrator.deploy.records import Footprint
from orchestrator.deploy.store import stored_footprint
from orchestrator.deploy.teardown import close_ended
from orchestrator.spec.diagnostics import Diagnostic, InputError, RunError, suggest


def choose_deployment(controller: Controller, name: str | None) -> Footprint | None:
    """Picks the named one, else this job's, else the only one. Gives None if none is up."""
    candidates = _candidates(controller, name)
    exact = [each for each in candidates if name == each.key]
    candidates = exact or [each for each in candidates if name == each.name] or candidates
    _refuse_several([each.key for each in candidates])
    return candidates[0] if candidates else None


def all_deployments(controller: Controller) -> list[Footprint]:
    return _candidates(controller, None)


def choose_family(controller: Controller, name: str | None) -> list[Footprint]:
    """Pick what `down` stops: one deployment, or all the lanes of a suite."""
    candidates = _candidates(controller, name)
    candidates = [each for each in candidates if name in (each.key, each.family)] or candidates
    _refuse_several(list(dict.fromkeys(each.family for each in candidates)))
    _, damaged = readable_footprints(controller)
    if candidates and damaged and not name:
        # The user may mean the deployment whose record is damaged.
        family = candidates[0].family
        message = f"{family} is up, and so is a deployment whose record cannot be read"
        remedy = f"To stop {family}, add --name {shlex.quote(family)}."
        raise InputError.of("several-deployments", message, remedy)
    return candidates


def readable_footprints(controller: Controller) -> tuple[list[Footprint], list[RunError]]:
    """Gives the footprints that can be read, and an error for each record that cannot."""
    found: list[Footprint] = []
    damaged = []
    for path in controller.store.paths():
        try:
            found += filter(None, [stored_footprint(path)])
        except RunError as error:
            damaged.append(error)
    return found, damaged


def _candidates(controller: Controller, name: str | None) -> list[Footprint]:
    if name:
        stored_footprint(controller.store.path(name))  # which raises if that record is damaged
    stored, damaged = readable_footprints(controller)
    found = [each for each in stored if not _has_ended(controller, each)]
    candidates = [each for each in found if name in (None, each.key, each.name, each.family)]
    candidates = [each for each in candidates if not _is_elsewhere(each)] or candidates
    if job := os.environ.get("SLURM_JOB_ID"):  # a job never picks another job's by default
        candidates = [
            each
            for each in candidates
            if name in (each.key, each.family) or str(each.cluster.slurm_job or job) == job
        ]
    problems = [found for error in damaged for found in error.diagnostics]
    if problems and not (candidates or (name and found)):
        raise RunError(*problems)
    controller.reporter.report(Diagnostic("warning", d.code, d.message, d.remedy) for d in problems)
    if name and found and not candidates:
        keys = [each.key for each in found]
        raise InputError.of("no-deployment", f'"{name}" is not up', suggest(name, keys))
    return candidates


def _has_ended(controller: Controller, footprint: Footprint) -> bool:
    """Drops the record of a deployment whose SLURM job is over."""
    if not (footprint.cluster.slurm_job and TRANSPORTS["slurm"](footprint.cluster).has_ended()):
        return False
    with contextlib.suppress(RunError):  # the next command will try again
        closed = close_ended(controller, footprint, controller.store.logs(footprint.key))
        controller.reporter.report(closed.unsaved)
    return True


def _is_elsewhere(footprint: Footprint) -> bool:
    try:
        return bool(
            footprint.cluster.slurm_job and TRANSPORTS["slurm"](footprint.cluster).is_elsewhere
        )
    except RunError:  # this machine has no SLURM
        return True


def _refuse_several(keys: list[str]) -> None:
    if len(keys) > 1:
        message = f"{len(keys)} deployments are up: {', '.join(keys)}"
        raise InputError.of("several-deployments", message, "Pick one with --name.")
