"""Decides the host, GPUs and ports of every process."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.config.cluster import Cluster
from orchestrator.diagnostics import InputError
from orchestrator.engines import Engine
from orchestrator.engines.base import PortBlock
from orchestrator.plan import Group, Process, Worker

_LAST_PORT = 65535


@dataclass(frozen=True)
class Placement:
    """Its processes have no env or argv yet."""

    workers: list[Worker]
    router: Process | None
    hosts_needed: int


class PortPool:
    """Kept by address, not by host, because two host names may be one machine."""

    def __init__(self) -> None:
        self._taken: dict[str, set[int]] = defaultdict(set)

    def take(self, address: str, blocks: Iterable[PortBlock]) -> dict[str, int]:
        taken = self._taken[address]
        ports: dict[str, int] = {}
        for block in blocks:
            for base in range(block.first_choice, _LAST_PORT + 1 - max(block.offsets.values())):
                chosen = {name: base + offset for name, offset in block.offsets.items()}
                if taken.isdisjoint(chosen.values()):
                    break
            else:
                raise InputError.of(
                    "no-ports",
                    f"the ports from {block.first_choice} up run out on {address}",
                    "Lower them under ports in the cluster file.",
                )
            taken.update(chosen.values())
            ports |= chosen
        return ports


def place(
    groups: Sequence[Group], cluster: Cluster, engine: Engine, addresses: Mapping[str, str]
) -> Placement:
    """Past the cluster's last host it uses placeholders, so that every other check still runs."""
    pool, workers, numbers = PortPool(), [], itertools.count()

    def host_and_address(index: int) -> tuple[str, str]:
        host = cluster.hosts[index] if index < len(cluster.hosts) else f"host-{index + 1}"
        return host, addresses.get(host, host)

    router = None
    if sum(group.workers for group in groups) > 1:
        host, address = host_and_address(0)
        ports = pool.take(address, engine.router_ports(cluster.ports))
        router = Process("router", "router", 0, 0, host, address, (), ports)

    for group in groups:
        for index in range(group.workers):
            ranks = []
            for rank in range(group.nodes):
                host, address = host_and_address(next(numbers))
                name = f"{group.role}-{index}" + (f".{rank}" if rank else "")
                gpus = tuple(range(group.gpus // group.nodes))
                ports = pool.take(address, engine.worker_ports(group, rank, cluster.ports))
                ranks.append(Process(name, group.role, index, rank, host, address, gpus, ports))
            workers.append(Worker(group, tuple(ranks)))
    return Placement(workers, router, next(numbers))
