"""Turns a topology and a cluster into a deployment that is ready to start."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.compiler import compile_plan, draft_plan
from orchestrator.compiler.flatten import flatten
from orchestrator.compiler.node_facts import add_hardware
from orchestrator.deploy.allocations.slurm import SlurmTransport, this_cluster
from orchestrator.deploy.changes.placement import loaded_plan
from orchestrator.deploy.doctor.survey import Survey, gather_facts, survey
from orchestrator.deploy.live import Controller, LiveDeployment
from orchestrator.deploy.records import DeploymentRecord, Starter, key_of
from orchestrator.deploy.simulation import check_faults, with_loopback_hosts, without_pinned_hosts
from orchestrator.deploy.starting.free_hosts import free_hosts_first
from orchestrator.deploy.store import stored_footprint
from orchestrator.deploy.teardown import close_ended
from orchestrator.deploy.undoing import options_in
from orchestrator.spec.diagnostics import Diagnostic, InputError, RunError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology

NO_CLUSTER = InputError.of(
    "no-cluster",
    "there is no cluster to run on",
    "Write a cluster.yaml (`orch init` starts one), or pass --cluster or --hosts.\n"
    "Under SLURM, use `orch submit`, or run this inside sbatch or salloc.\n"
    "To rehearse on this machine with no GPU, pass --sim.",
)


@contextmanager
def prepare_deployment(
    controller: Controller,
    topology: LayeredTopology,
    cluster: ClusterFile,
    *,
    simulated: bool,
    strict: bool = False,
    tolerant: bool = False,
    alias: str = "",
    starter: Starter | None = None,
    as_if_alone: bool = False,
) -> Iterator[LiveDeployment]:
    """Compiles before it contacts a host, and again with what the hosts have said.

    Unless it is `tolerant`, a host that gives no address is an error. Unless it is placed
    `as_if_alone`, its loaded workers stay where they are, and others' hosts are passed over.
    Without a `starter`, a running deployment keeps the one that it has.
    """
    has_hosts = bool(cluster.spec.hosts)
    if simulated and not has_hosts:
        topology = without_pinned_hosts(topology)
    plan = compile_plan(topology, cluster, strict=strict, simulated=simulated)
    if simulated:
        check_faults(plan)
    name = alias or plan.name
    cluster = with_hosts(controller, cluster, name, len(plan.hosts), simulated=simulated)
    if cluster.spec.slurm_job:
        cluster = _in_job(controller, cluster)
        _drop_if_requeued(controller, key_of(name, cluster.spec))
    up = controller.store.get(key_of(name, cluster.spec))
    topology = replace(topology, predates_observing=bool(up and up.plan.observe is None))
    hardware = plan.uses_gpus and not simulated
    loaded = loaded_plan(controller, up, topology) if up and not as_if_alone else None
    if has_hosts and not as_if_alone:
        cluster = free_hosts_first(
            controller,
            cluster,
            name,
            len(plan.hosts),
            hardware=hardware,
            pinned=topology.spec.pinned_hosts,
            keep_unreachable=tolerant,
        )
        plan = draft_plan(topology, cluster, loaded=loaded)
    hosts = plan.hosts if has_hosts else cluster.spec.hosts
    with controller.connect(cluster.spec, hosts) as fleet:
        spec, mounted = cluster.spec, None if simulated or plan.container == "none" else plan.model
        surveys = fleet.attempt(lambda node: survey(node, spec, mounted, hardware=hardware))
        if not tolerant and (problems := list(_problems(surveys))):
            raise RunError(*problems)
        facts = gather_facts(fleet, surveys, plan, simulated=simulated)
        plan = compile_plan(
            topology, cluster, facts, strict=strict, simulated=simulated, loaded=loaded
        )
        site = add_hardware(cluster, facts).spec.without_env()
        flat = flatten(plan, topology, keep_secrets=True)
        record = DeploymentRecord(
            secrets.token_hex(6),
            plan,
            site,
            flat,
            simulated,
            alias=alias,
            options=options_in(topology),
            starter=starter or (up.starter if up else None),
        )
        yield LiveDeployment(controller, record, fleet, surveys)


def with_hosts(
    controller: Controller, cluster: ClusterFile, name: str, count: int, *, simulated: bool
) -> ClusterFile:
    """Return the cluster. A rehearsal that has none gets `count` hosts on this machine."""
    if cluster.spec.hosts:
        return cluster
    if not simulated or cluster.spec.transport == "slurm":
        raise NO_CLUSTER
    # A rehearsal that shrinks keeps its hosts, since its healthy workers may be on the last ones.
    running = controller.store.get(name)
    if running and running.simulated:
        count = max(count, len(running.cluster.hosts))
    return with_loopback_hosts(cluster, name, count, controller.store.home)


def _in_job(controller: Controller, cluster: ClusterFile) -> ClusterFile:
    changes = {"slurm_cluster": cluster.spec.slurm_cluster or this_cluster()}
    if "work_dir" not in cluster.spec.model_fields_set:
        # When a job is cancelled its nodes are gone, and logs on a shared disk are not.
        changes["work_dir"] = str(controller.store.home / "nodes")
    return replace(cluster, spec=cluster.spec.model_copy(update=changes))


def _drop_if_requeued(controller: Controller, key: str) -> None:
    """A job that lost its node has left a record of hosts that are no longer the job's."""
    footprint = stored_footprint(controller.store.path(key))
    if footprint and SlurmTransport(footprint.cluster).has_ended():
        closed = close_ended(controller, footprint, controller.store.logs(key))
        controller.reporter.report(closed.unsaved)


def _problems(surveys: Mapping[str, Survey | RunError]) -> Iterator[Diagnostic]:
    for host, found in surveys.items():
        if isinstance(found, RunError):
            yield from found.diagnostics
        elif not found.address:
            message, remedy = found.address_problem
            yield Diagnostic("error", "node-address", f"{host}: {message}", remedy)
