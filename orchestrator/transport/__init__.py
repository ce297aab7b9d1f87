"""Runs a command on a host. To add a way, implement `Transport` and list it here."""

from collections.abc import Callable

from orchestrator.config.cluster import Cluster
from orchestrator.transport.base import Channel, Transport, UnreachableError
from orchestrator.transport.local import LocalTransport
from orchestrator.transport.slurm import SlurmTransport

__all__ = ["TRANSPORTS", "Channel", "Transport", "UnreachableError"]


def _ssh(cluster: Cluster) -> Transport:
    from orchestrator.transport.ssh import SshTransport  # Fabric takes 0.25 s to import

    return SshTransport(cluster.ssh)


TRANSPORTS: dict[str, Callable[[Cluster], Transport]] = {
    "ssh": _ssh,
    "slurm": SlurmTransport,
    "local": lambda cluster: LocalTransport(),
}
