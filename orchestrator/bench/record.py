"""Writes down what a run ran on, so that its folder can be rerun and compared with another."""

import platform
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from orchestrator.bench.refusals import has_results_to_keep, refuse_other_run
from orchestrator.bench.server import Server
from orchestrator.compiler.flatten import flatten
from orchestrator.deploy.doctor.software import digest_in
from orchestrator.deploy.fleet import Node
from orchestrator.deploy.fleet.launches import runtimes_on
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.results import RunRecord
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.plan.marking import CONTAINER_ARGS, PlanMarker
from orchestrator.spec.plan.secrets import mask_plan, mask_sweep
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.yaml.writer import write_yaml

_OF_A_JOB = {"slurm_job", "slurm_cluster", "hosts", "work_dir"}


def run_of_server(server: Server, sweep: Sweep) -> RunRecord:
    shown = mask_sweep(sweep, server.secrets)
    return RunRecord(server.name, server.url, server.model, False, shown, versions=_own_versions())


def run_of_deployment(record: DeploymentRecord, sweep: Sweep) -> RunRecord:
    """What is known of the run before its servers have been asked."""
    plan = mask_plan(replace(record.plan, sweep=sweep))
    return RunRecord(plan.name, plan.url, plan.served_as, record.runs_no_model, plan.sweep, plan)


def record_run(live: LiveDeployment, sweep: Sweep, folder: RunFolder) -> None:
    probes = live.probes
    run = replace(
        run_of_deployment(live.record, sweep),
        versions=_own_versions() | {live.plan.engine: probes.reported_version()},
        nodes=_node_facts(live),
        capacities=live.record.capacities,
        disagreements=[found.message for found in probes.disagreements()],
    )
    refuse_other_run(folder, run)
    if has_results_to_keep(folder):
        earlier = folder.read_run()
        # An evaluation alone was recorded before this launch was up, so it knows less of it.
        if earlier.plan and folder.read_points():
            # The hosts may have changed. The record keeps the first, and each point names its own.
            plan = replace(earlier.plan, sweep=run.sweep)
            run = replace(earlier, sweep=run.sweep, plan=plan, nodes=run.nodes | earlier.nodes)
    elif folder.has_run and folder.read_accuracy():
        folder.set_accuracy_aside()  # it failed, and may be that of another launch
    folder.write_run(run)
    folder.write_inputs(_topology_text(live.record, sweep), _cluster_text(live.record))


def record_sweep(live: LiveDeployment, sweep: Sweep, folder: RunFolder) -> None:
    """For a sweep whose points were not known beforehand. It asks no server."""
    run, shown = folder.read_run(), mask_plan(replace(live.plan, sweep=sweep)).sweep
    folder.write_run(replace(run, sweep=shown, plan=run.plan and replace(run.plan, sweep=shown)))
    folder.write_inputs(_topology_text(live.record, sweep), _cluster_text(live.record))


def _own_versions() -> dict[str, str]:
    return {"orch": version("orch"), "python": platform.python_version()}


def _node_facts(live: LiveDeployment) -> dict[str, dict[str, Any]]:
    def facts(node: Node) -> dict[str, Any]:
        found: dict[str, Any] = node.call("facts")
        digests = {
            runtime.image: digest_in(node.call("run", argv=inspect)[1])
            for runtime in runtimes_on(live.record, node.host)
            if (inspect := runtime.inspect_image())
        }
        if digests:  # `image_digest` is that of the host's first process
            found |= {"image_digest": next(iter(digests.values())), "image_digests": digests}
        return found

    return {
        host: {"error": str(found)} if isinstance(found, RunError) else found
        for host, found in live.fleet.attempt(facts).items()
    }


def _topology_text(record: DeploymentRecord, sweep: Sweep) -> str:
    """Returns the run's topology.yaml, with this sweep and the launch's own sized_for."""
    launched = record.launched
    pinned = launched.spec.model_copy(update={"sized_for": launched.spec.sizing})
    plan = replace(record.plan, sweep=sweep)
    return flatten(plan, replace(launched, spec=pinned), keep_secrets=False)


def _cluster_text(record: DeploymentRecord) -> str:
    cluster = record.cluster
    left_out = _OF_A_JOB if cluster.slurm_job else set()
    keys = cluster.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
    if cluster.container_args:
        keys["container_args"] = list(
            PlanMarker(record.plan).words(CONTAINER_ARGS, cluster.container_args)
        )
    return write_yaml(keys) or "{}\n"
