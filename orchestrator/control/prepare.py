"""From files to a deployment that is ready to start."""

import ipaddress
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.compiler import compile_plan
from orchestrator.compiler.flatten import flatten
from orchestrator.config.cluster import ClusterFile
from orchestrator.config.layers import LayeredTopology
from orchestrator.control.fleet import Fleet
from orchestrator.control.simulation import check_faults, on_loopback
from orchestrator.diagnostics import InputError, RunError
from orchestrator.store.deployments import Deployment


@contextmanager
def prepared(
    topology: LayeredTopology,
    cluster: ClusterFile,
    home: Path,
    *,
    simulated: bool,
    strict: bool = False,
) -> Iterator[tuple[Deployment, Fleet]]:
    """Compiles before it contacts a host, and again once the hosts have told their addresses."""
    plan = compile_plan(topology, cluster, strict=strict)
    if simulated:
        check_faults(plan)
    if not cluster.spec.hosts:
        if not simulated:
            raise InputError.of(
                "no-cluster",
                "there is no cluster to run on",
                "Write a cluster.yaml (`orch init` starts one), or pass --cluster or --hosts.\n"
                "To rehearse on this machine with no GPU, pass --sim.",
            )
        cluster = on_loopback(cluster, plan, home)
    with Fleet(cluster.spec, cluster.spec.hosts[: len(plan.hosts)]) as fleet:
        interface = cluster.spec.interface
        addresses = fleet.each(
            lambda node: node.call("address", host=node.host, interface=interface)
        )
        _refuse_stray_loopback(addresses)
        plan = compile_plan(topology, cluster, addresses)
        site, flat = cluster.spec.without_env(), flatten(plan, topology, keep_secrets=True)
        yield Deployment(secrets.token_hex(6), plan, site, flat, simulated), fleet


def _refuse_stray_loopback(addresses: dict[str, str]) -> None:
    """Debian maps a machine's own name to 127.0.1.1, which its peers cannot use."""
    local = [host for host, found in addresses.items() if ipaddress.ip_address(found).is_loopback]
    if 0 < len(local) < len(addresses):
        raise RunError.of(
            "loopback-address",
            f"{local[0]} resolves to {addresses[local[0]]}, which the other hosts cannot reach",
            "Set interface in the cluster file.",
        )
