"""Runs a command on a host. To add a way, implement `Transport` and list it here."""

from collections.abc import Callable

from orchestrator.deploy.allocations.base import Channel, Transport, UnreachableError
from orchestrator.deploy.allocations.local import LocalTransport
from orchestrator.deploy.allocations.slurm import SlurmTransport
from orchestrator.spec.schema.cluster import Cluster

__all__ = ["TRANSPORTS", "Channel", "Transport", "UnreachableError"]


def _ssh(cluster: Cluster) -> Transport:
    from orchestrator.deploy.allocations.ssh import SshTransport  # Fabric takes 0.25 s to import

    return SshTransport(cluster.ssh)


TRANSPORTS: dict[str, Callable[[Cluster], Transport]] = {
    "ssh": _ssh,
    "slurm": SlurmTransport,
    "local": lambda cluster: LocalTransport(),
}
