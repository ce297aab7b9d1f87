"""The variables that tell the libraries under any engine which network and GPUs to use."""

from collections.abc import Container

from orchestrator.spec.plan import Group, Key, Process
from orchestrator.spec.schema.cluster import Cluster

# The engines close an idle connection after 5 s. A router may reuse one for 50 s and aiperf for
# 300 s, and a request that is sent just as its connection closes is lost.
KEEP_ALIVE_SECONDS = 900


def collectives_env(cluster: Cluster) -> dict[str, str | None]:
    """Return the variables that give NCCL and Gloo the cluster's interface and RDMA devices."""
    devices = ",".join(cluster.rdma_devices)
    return {
        "GLOO_SOCKET_IFNAME": cluster.interface,
        "NCCL_SOCKET_IFNAME": cluster.interface,
        # Without the "=", NCCL takes each name as a prefix, and mlx5_1 matches mlx5_10.
        "NCCL_IB_HCA": f"={devices}" if devices else None,
    }


def mori_env(cluster: Cluster, needed_modules: Container[str]) -> dict[str, str]:
    """Return the variables that give MoRI the cluster's network, if the worker uses MoRI.

    Without them, MoRI takes every RDMA device and the first interface that it finds.
    """
    if "mori" not in needed_modules:
        return {}
    env = {
        "MORI_RDMA_DEVICES": ",".join(cluster.rdma_devices),
        "MORI_SOCKET_IFNAME": cluster.interface,
    }
    return {name: value for name, value in env.items() if value}


def nixl_env(cluster: Cluster, group: Group) -> dict[str, str]:
    """Return the variable that limits UCX, which NIXL runs on, to the cluster's RDMA devices.

    The result is empty if the group's UCX_TLS asks for TCP, which needs other devices.
    """
    transports = group.text(Key("env", "UCX_TLS")) or ""
    if not cluster.rdma_devices or "tcp" in transports:
        return {}
    ports = (name if ":" in name else f"{name}:1" for name in cluster.rdma_devices)
    return {"UCX_NET_DEVICES": ",".join(ports)}


def gpu_mask(rank: Process) -> dict[str, str]:
    """Return the CUDA_VISIBLE_DEVICES that shows a rank its own GPUs. HIP reads that variable too.

    The result is empty if the rank's GPUs start at 0, since the engine then picks them by itself.
    """
    if rank.gpus[0] == 0:
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, rank.gpus))}
