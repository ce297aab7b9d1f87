"""Writes down what a run ran on, so that its folder can be rerun and compared with another."""

import platform
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import yaml

from orchestrator.compiler.flatten import flatten
from orchestrator.config.layers import layered
from orchestrator.config.reader import read_text
from orchestrator.config.sweep import Sweep
from orchestrator.control.deploy.launches import runtime_of
from orchestrator.control.deploy.probes import Probes
from orchestrator.control.doctor.checks import digest_in
from orchestrator.control.fleet import Fleet, Node
from orchestrator.diagnostics import RunError
from orchestrator.plan.secrets import secrets_of
from orchestrator.store.deployments import Deployment
from orchestrator.store.runs import Run, RunFolder


def own_versions() -> dict[str, str]:
    return {"orch": version("orch"), "python": platform.python_version()}


def run_of(deployment: Deployment, sweep: Sweep) -> Run:
    plan = replace(deployment.plan, sweep=sweep)
    return Run(plan.name, plan.url, plan.served_as, deployment.simulated, sweep, plan)


def record(deployment: Deployment, fleet: Fleet, sweep: Sweep, folder: RunFolder) -> None:
    plan = deployment.plan
    folder.secrets.update(secrets_of(plan))

    def facts(node: Node) -> dict[str, Any]:
        found: dict[str, Any] = node.call("facts")
        if inspect := runtime_of(deployment).inspect_image():
            found["image_digest"] = digest_in(node.call("run", argv=inspect)[1])
        return found

    nodes = {
        host: {"error": str(found)} if isinstance(found, RunError) else found
        for host, found in fleet.attempt(facts).items()
    }
    probes = Probes(plan, fleet)
    versions = own_versions() | {plan.engine: probes.reported_version()}
    differs = [found.message for found in probes.disagreements()]
    run = replace(run_of(deployment, sweep), versions=versions, nodes=nodes, disagreements=differs)
    folder.write_run(run)

    # A sweep below the servers' size must not shrink them when the folder is run again.
    topology = layered([read_text(deployment.topology, "topology.yaml")], (), plan.name)
    again = sweep.model_copy(update={"concurrency": _covering(sweep.concurrency, plan.sized_for)})
    text = flatten(replace(plan, sweep=again), topology, keep_secrets=False)
    folder.write("topology.yaml", text.encode())
    of_the_job = {"slurm_job", "hosts", "work_dir"} if deployment.cluster.slurm_job else set()
    site = deployment.cluster.model_dump(mode="json", exclude_defaults=True, exclude=of_the_job)
    folder.write("cluster.yaml", yaml.safe_dump(site, sort_keys=False).encode())


def _covering(concurrency: list[int], sized_for: int | None) -> list[int]:
    return [*concurrency, sized_for] if sized_for and sized_for not in concurrency else concurrency
