"""These settings tell an engine's libraries which network to use, and for how long."""

from collections.abc import Container

from orchestrator.spec.schema.cluster import Cluster

# The engines close an idle connection after 5 s. A router may reuse one for 50 s and aiperf for
# 300, and a request that is sent as its connection closes is lost.
KEEP_ALIVE_SECONDS = 900


def mori_env(cluster: Cluster, modules: Container[str]) -> dict[str, str]:
    """Without these, MoRI takes every RDMA device and the first interface that it finds."""
    env = {
        "MORI_RDMA_DEVICES": ",".join(cluster.rdma_devices),
        "MORI_SOCKET_IFNAME": cluster.interface,
    }
    return {name: value for name, value in env.items() if value and "mori" in modules}


def nixl_env(cluster: Cluster, transports: str | None) -> dict[str, str]:
    """NIXL leaves the choice of devices to UCX, which could not run TCP over RDMA's alone."""
    if not cluster.rdma_devices or "tcp" in (transports or ""):
        return {}
    ports = (name if ":" in name else f"{name}:1" for name in cluster.rdma_devices)
    return {"UCX_NET_DEVICES": ",".join(ports)}
