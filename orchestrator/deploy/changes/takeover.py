"""Decides whether a command may change or adopt a running deployment that has its name."""

import os
import shlex

from orchestrator.deploy.records import DeploymentRecord
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError


def refuse_replacement(
    running: DeploymentRecord, wanted: DeploymentRecord, *, has_lost_hosts: bool
) -> None:
    """Raise if `wanted` has the running deployment's name, but looks like another deployment.

    A deployment that has lost hosts may move to wholly different ones.
    """
    if wanted.belongs_to_a_run:
        return  # A run has already checked that it started this deployment.
    remedy = f"To start this beside it, add --set name=OTHER. To replace it, {_stop_it(running)}."
    other_file = _other_file(running, wanted)
    is_elsewhere = set(running.plan.hosts).isdisjoint(wanted.cluster.hosts)
    if wanted.simulated and not running.simulated:
        problem = "and --sim would replace it with simulated workers"
    elif is_elsewhere and not running.simulated and not has_lost_hosts:
        problem = f"on {running.plan.hosts[0]}, and this cluster has none of the hosts that it uses"
    elif other_file:
        problem = f"and was started from {other_file}, which is another file"
        remedy = (
            "To start this beside it, add --set name=OTHER. "
            f"To change it to this file, add --set name={shlex.quote(running.name)}."
        )
    else:
        return
    raise InputError.of("already-up", f"{running.key} is already up {problem}", remedy)


def refuse_adoption(running: DeploymentRecord, folder: RunFolder, *, resume: bool) -> None:
    """Raise unless the run in `folder` is being resumed, and has itself left this deployment up.

    A run stops its deployment when it ends, so it must never adopt one that it did not start.
    """
    owner = running.starter.run_folder if running.starter else ""
    if running.starter:
        is_own = owner == os.path.realpath(folder.path)
    else:  # Earlier releases did not record which run it was.
        is_own = running.belongs_to_a_run and folder.request.exists()
    if resume and is_own:
        return
    message = f"{running.key} is {'still' if resume else 'already'} up"
    if not is_own:
        message += ", and this run did not start it"
    if owner:
        choice = f"To continue the run that left it up, add --resume --out {shlex.quote(owner)}."
    else:
        choice = "To measure it, use `orch sweep`. To run beside it, add --set name=OTHER."
    raise InputError.of("already-up", message, f"{choice} Otherwise, {_stop_it(running)}.")


def _other_file(running: DeploymentRecord, wanted: DeploymentRecord) -> str:
    """Return the running deployment's file, if the two share nothing but a file name."""
    if not (running.starter and wanted.starter and wanted.starter.named_after):
        return ""
    earlier = running.starter.named_after
    was_moved = not os.path.exists(earlier)
    return "" if was_moved or earlier == wanted.starter.named_after else earlier


def _stop_it(running: DeploymentRecord) -> str:
    return f"first run `orch down --name {shlex.quote(running.key)}`"
