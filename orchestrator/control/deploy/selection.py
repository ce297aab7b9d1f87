"""Which deployment a command is about."""

import os

from orchestrator.control.deploy.teardown import close_ended
from orchestrator.diagnostics import InputError, suggest
from orchestrator.store.deployments import Deployment, DeploymentStore
from orchestrator.transport import TRANSPORTS


def choose_deployment(store: DeploymentStore, name: str | None) -> Deployment | None:
    """The named one, else this job's, else the only one. None if there are none at all."""
    if name and (named := store.get(name)) and not named.cluster.slurm_job:
        return named
    fitting = _fitting(store, name)
    fitting = [each for each in fitting if name in (each.key, each.name)] or fitting
    _refuse_several([each.key for each in fitting])
    return fitting[0] if fitting else None


def choose_family(store: DeploymentStore, name: str | None) -> list[Deployment]:
    """Likewise, but that the lanes of a suite count as one."""
    if name and (named := store.get(name)) and not (named.cluster.slurm_job or named.alias):
        return [named]
    fitting = _fitting(store, name)
    _refuse_several(list(dict.fromkeys(each.family for each in fitting)))
    return fitting


def _fitting(store: DeploymentStore, name: str | None) -> list[Deployment]:
    found = []
    for deployment in store.all():
        if deployment.cluster.slurm_job and TRANSPORTS["slurm"](deployment.cluster).has_ended():
            close_ended(deployment, store, store.logs(deployment.key))
        else:
            found.append(deployment)
    fitting = [each for each in found if name in (None, each.key, each.name, each.family)]
    if job := os.environ.get("SLURM_JOB_ID"):  # a job never picks another job's by default
        fitting = [
            d
            for d in fitting
            if name in (d.key, d.family) or str(d.cluster.slurm_job or job) == job
        ]
    keys = [deployment.key for deployment in fitting or found]
    if name and found and not fitting:
        raise InputError.of("no-deployment", f'"{name}" is not up', suggest(name, keys))
    return fitting


def _refuse_several(keys: list[str]) -> None:
    if len(keys) > 1:
        message = f"{len(keys)} deployments are up: {', '.join(keys)}"
        raise InputError.of("several-deployments", message, "Pick one with --name.")
