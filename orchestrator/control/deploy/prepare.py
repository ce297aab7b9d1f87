"""From files to a deployment that is ready to start."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from orchestrator.compiler import compile_plan
from orchestrator.compiler.flatten import flatten
from orchestrator.config.cluster import ClusterFile
from orchestrator.config.layers import LayeredTopology
from orchestrator.control.deploy.simulation import check_faults, on_loopback
from orchestrator.control.doctor.survey import Survey, filled, survey
from orchestrator.control.fleet import Fleet
from orchestrator.diagnostics import Diagnostic, InputError, RunError
from orchestrator.store.deployments import Deployment, DeploymentStore

NO_CLUSTER = InputError.of(
    "no-cluster",
    "there is no cluster to run on",
    "Write a cluster.yaml (`orch init` starts one), or pass --cluster or --hosts.\n"
    "Under SLURM, use `orch submit`, or run this inside sbatch or salloc.\n"
    "To rehearse on this machine with no GPU, pass --sim.",
)


@dataclass(frozen=True)
class Prepared:
    deployment: Deployment
    fleet: Fleet
    surveys: Mapping[str, Survey | RunError]


@contextmanager
def prepared(
    topology: LayeredTopology,
    cluster: ClusterFile,
    store: DeploymentStore,
    *,
    simulated: bool,
    strict: bool = False,
    tolerant: bool = False,
) -> Iterator[Prepared]:
    """Compiles before it contacts a host, and again with what the hosts have said.

    Unless it is `tolerant`, a host that gives no address is an error.
    """
    plan = compile_plan(topology, cluster, strict=strict)
    if simulated:
        check_faults(plan)
    if not cluster.spec.hosts:
        if not simulated or cluster.spec.transport == "slurm":
            raise NO_CLUSTER
        cluster = on_loopback(cluster, plan.name, len(plan.hosts), store.home)
    if cluster.spec.slurm_job and "work_dir" not in cluster.spec.model_fields_set:
        # When a job is cancelled its nodes are gone, and logs on a shared disk are not.
        shared = cluster.spec.model_copy(update={"work_dir": str(store.home / "nodes")})
        cluster = replace(cluster, spec=shared)
    hardware = plan.uses_gpus and not simulated
    with Fleet(cluster.spec, cluster.spec.hosts[: len(plan.hosts)]) as fleet:
        interface = cluster.spec.interface
        surveys = fleet.attempt(lambda node: survey(node, interface, hardware=hardware))
        if not tolerant and (problems := list(_problems(surveys))):
            raise RunError(*problems)
        answered = {host: found for host, found in surveys.items() if isinstance(found, Survey)}
        cluster = filled(cluster, answered, plan) if hardware and answered else cluster
        addresses = {host: found.address for host, found in answered.items() if found.address}
        plan = compile_plan(topology, cluster, addresses, strict=strict)
        site, flat = cluster.spec.without_env(), flatten(plan, topology, keep_secrets=True)
        yield Prepared(
            Deployment(secrets.token_hex(6), plan, site, flat, simulated), fleet, surveys
        )


def _problems(surveys: Mapping[str, Survey | RunError]) -> Iterator[Diagnostic]:
    for host, found in surveys.items():
        if isinstance(found, RunError):
            yield from found.diagnostics
        elif not found.address:
            message, remedy = found.address_problem
            yield Diagnostic("error", "node-address", f"{host}: {message}", remedy)
