"""Decides the host, GPUs and ports of every process."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.adapters.frontends import Frontend
from orchestrator.adapters.services import Service
from orchestrator.adapters.wiring import PortBlock
from orchestrator.compiler.pools import GpuPool, Place, PortPool
from orchestrator.spec.diagnostics import InputError, suggest
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Group, Plan, Process, ProcessRole, Worker
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.topology import Topology


@dataclass(frozen=True)
class Placement:
    """Its processes have no env or argv yet."""

    workers: list[Worker]
    routers: list[Process]
    services: list[Process]
    hosts_needed: int


def packing_advice(topology: Topology, groups: Iterable[Group], cluster: Cluster) -> str:
    """Name the `packing` that could fit the workers on fewer hosts, or return "" if none could."""
    sizes = sorted(group.gpus for group in groups for _ in range(min(group.workers, 2)))
    two_fit = len(sizes) > 1 and sum(sizes[:2]) <= cluster.gpus_per_node
    if two_fit and topology.packing in (False, "role"):
        return 'With "packing: true", small workers share a host.'
    if topology.prefill and topology.packing != "gpu" and len(cluster.hosts) == 1:
        return 'To try disaggregation on one host, "packing: gpu" puts both roles on the same GPUs.'
    return ""


class Placer:
    """Past the cluster's last host it uses placeholders, so that every other check still runs.

    The processes of a `loaded` plan stay where they are, as far as the topology still has them.
    """

    def __init__(
        self,
        topology: LayeredTopology,
        cluster: Cluster,
        frontend: Frontend,
        addresses: Mapping[str, str],
        loaded: Plan | None = None,
    ) -> None:
        self._spec, self._node = topology.spec, topology.node
        self._cluster, self._frontend, self._addresses = cluster, frontend, addresses
        self._ports = PortPool()
        # A router or a service that is pinned to a host shares it, unless it is dedicated.
        spec, services = self._spec, filter(None, self._spec.services.values())
        kept = {h for g in (spec.prefill, spec.decode, spec.server) if g for h in g.hosts}
        kept.update(spec.router.hosts if spec.router.dedicated else ())
        kept.update(service.host for service in services if service.host and service.dedicated)
        self._pinned_hosts, self._loaded = kept, loaded
        self._former: dict[str, Process] = {}  # by name, the processes that stay

    def place(self, groups: Sequence[Group], services: Mapping[str, Service]) -> Placement:
        self._refuse_strange_pins()
        self._former = {process.name: process for process in self._staying(groups)}
        staying = self._former.values()
        taken = self._pinned_hosts | {
            p.host for p in staying if p.kind == "rank" or self._is_dedicated(p)
        }
        placeholders = (f"host-{n}" for n in itertools.count(len(self._cluster.hosts) + 1))
        self._free = (
            h for h in itertools.chain(self._cluster.hosts, placeholders) if h not in taken
        )
        workers = list(self._workers(groups))
        hosts = list(dict.fromkeys(rank.host for worker in workers for rank in worker.ranks))
        routers = list(self._routers(groups, hosts)) if self._frontend.is_needed(groups) else []
        others = list(self._services(services, hosts[0]))
        count = len({*hosts, *(process.host for process in (*routers, *others))})
        # Workers take their ports last, so that they never move the endpoint's.
        in_turn = sorted(workers, key=lambda worker: worker.leader.name not in self._former)
        done = {worker.leader.name: self._with_ports(worker) for worker in in_turn}
        return Placement([done[worker.leader.name] for worker in workers], routers, others, count)

    def _staying(self, groups: Sequence[Group]) -> Iterator[Process]:
        if not (loaded := self._loaded):
            return
        usable, spec = set(self._cluster.hosts) - self._pinned_hosts, self._spec
        wanted = {g.role: g for g in groups}
        keeps_first_role = False
        for worker in loaded.workers:
            was, now = worker.group, wanted.get(worker.group.role)
            is_wanted = now and worker.leader.worker < now.workers
            allowed = (now and getattr(spec, now.role).hosts) or usable
            fits = all(
                r.host in allowed and r.gpus[-1] < self._cluster.gpus_per_node for r in worker.ranks
            )
            if now and is_wanted and fits and (was.gpus, was.nodes) == (now.gpus, now.nodes):
                keeps_first_role |= now is groups[0]
                yield from worker.ranks
        for process in (p for p in loaded.processes if p.kind != "rank"):
            if self._is_dedicated(process):
                was_apart = all(other.kind != "rank" for other in loaded.on_host[process.host])
                if was_apart and process.host in usable:
                    yield process
            elif keeps_first_role and process.host in self._cluster.hosts:
                yield process  # The endpoint keeps its address, even if the worker there leaves.

    def _is_dedicated(self, process: Process) -> bool:
        is_router = process.kind == "frontend"
        block = self._spec.router if is_router else self._spec.services.get(process.name)
        return bool(block and block.dedicated)

    def _refuse_strange_pins(self) -> None:
        known = self._cluster.hosts
        if known and (strange := [h for h in self._spec.pinned_hosts if h not in known]):
            message = f"the topology pins {strange[0]}, which is not among the cluster's hosts"
            remedy = suggest(strange[0], known) or "Add it to them, or pin another."
            origin = self._node.origin(*self._spec.pinned_hosts[strange[0]])
            raise InputError.of("unknown-host", message, remedy, origin)

    def _gpu_pools(self, groups: Sequence[Group]) -> dict[str, GpuPool]:
        """Return the pool that each role takes its GPUs from. Two roles may have the same one."""
        per_node, packing = self._cluster.gpus_per_node, self._spec.packing
        pools: dict[tuple[tuple[str, ...], str | None], GpuPool] = {}
        of_role: dict[str, GpuPool] = {}
        # To share GPUs, each role has a pool of its own, and both pools start at the same host.
        shared_hosts = itertools.tee(self._free, len(groups))
        for group, same_hosts in zip(groups, shared_hosts, strict=True):
            pins = tuple(getattr(self._spec, group.role).hosts)
            if packing == "gpu":
                hosts = self._pinned(group, groups, pins) if pins else same_hosts
                of_role[group.role] = GpuPool(hosts, per_node, packing=True)
                continue
            hosts = self._pinned(group, groups, pins) if pins else self._free
            kind = (pins, group.role if packing == "role" and not pins else None)
            if kind not in pools and any(set(pins) & set(other) for other, _ in pools):
                message = "overlaps the hosts of prefill, so workers would share GPUs"
                remedy = "Give each role its own hosts, or both the very same."
                origin = self._node.origin(group.role, "hosts")
                raise InputError.of("bad-value", message, remedy, origin)
            of_role[group.role] = pools.setdefault(kind, GpuPool(hosts, per_node, bool(packing)))
        return of_role

    def _workers(self, groups: Sequence[Group]) -> Iterator[Worker]:
        of_role = self._gpu_pools(groups)
        staying: dict[tuple[str, int], dict[str, tuple[int, ...]]] = defaultdict(dict)
        nodes: dict[str, int] = {group.role: group.nodes for group in groups}
        for rank in (process for process in self._former.values() if process.kind == "rank"):
            of_role[rank.role].reserve((rank.host, rank.gpus), alone=nodes[rank.role] > 1)
            own = staying[rank.role, rank.worker]
            own[rank.host] = (*own.get(rank.host, ()), *rank.gpus)
        for group in groups:
            pool, each = of_role[group.role], group.gpus // group.nodes
            for index in range(group.workers):
                places = list(staying[group.role, index].items()) or [
                    pool.take(each, alone=group.nodes > 1) for _ in range(group.nodes)
                ]
                yield self._worker(group, index, places)

    def _pinned(self, group: Group, groups: Sequence[Group], pins: Sequence[str]) -> Iterator[str]:
        ranks = [process for process in self._former.values() if process.kind == "rank"]
        shares_gpus = self._spec.packing == "gpu"
        occupied = {rank.host for rank in ranks if rank.role == group.role or not shares_gpus}
        yield from (host for host in pins if host not in occupied)
        message = f"{', '.join(pins)} cannot hold all the workers that are pinned there"
        remedy = f"Pin more hosts. {packing_advice(self._spec, groups, self._cluster)}".strip()
        raise InputError.of(
            "too-few-hosts", message, remedy, self._node.origin(group.role, "hosts")
        )

    def _worker(self, group: Group, index: int, places: Sequence[Place]) -> Worker:
        engine, each = self._frontend.engine, group.gpus // group.nodes
        spans = tuple(host for host, _ in places) if engine.uses_mpi else ()
        share = each // engine.processes_on_a_node(group)
        places = [
            (host, gpus[n : n + share]) for host, gpus in places for n in range(0, each, share)
        ]
        ranks = []
        for rank, (host, gpus) in enumerate(places):
            name = f"{group.role}-{index}" + (f".{rank}" if rank else "")
            placed = self._process(name, group.role, index, host, ())
            serves = bool(rank) and engine.takes_requests(group, rank)
            ranks.append(replace(placed, rank=rank, gpus=gpus, takes_requests=serves, spans=spans))
        return Worker(group, tuple(ranks))

    def _with_ports(self, worker: Worker) -> Worker:
        def ports(rank: Process) -> dict[str, int]:
            blocks = self._frontend.rank_ports(worker.group, rank.rank, self._cluster.ports)
            former = self._former.get(rank.name)
            return self._ports.take(rank.address, blocks, former.ports if former else None)

        return replace(worker, ranks=tuple(replace(r, ports=ports(r)) for r in worker.ranks))

    def _routers(self, groups: Sequence[Group], hosts: Sequence[str]) -> Iterator[Process]:
        spec = self._spec.router
        is_new = spec.dedicated and not spec.hosts
        places = self._free if is_new else itertools.cycle(spec.hosts or hosts)
        for index in range(spec.replicas):
            name = f"router-{index}" if spec.replicas > 1 else "router"
            blocks = self._frontend.ports(groups, self._cluster.ports)
            former = None if spec.hosts else self._former.get(name)
            host = former.host if former else next(places)
            yield replace(self._process(name, "router", index, host, blocks), kind="frontend")

    def _services(self, services: Mapping[str, Service], first: str) -> Iterator[Process]:
        """The dedicated ones share one host, since none is large."""
        is_wanted = any(s.spec.dedicated and not s.spec.host for s in services.values())
        staying = [p for p in self._former.values() if p.kind == "service"]
        former = (p.host for p in staying if self._is_dedicated(p))
        shared = {p.name: p.host for p in staying if not self._is_dedicated(p)}
        apart = next(itertools.chain(former, self._free)) if is_wanted else first
        for index, (name, service) in enumerate(services.items()):
            host = service.spec.host or (
                apart if service.spec.dedicated else shared.get(name, first)
            )
            placed = self._process(name, "service", index, host, service.ports(self._cluster.ports))
            if service.spec.port not in (None, placed.port):
                message, remedy = f"is taken by another process on {host}", "Choose another."
                origin = self._node.origin("services", name, "port")
                raise InputError.of("no-ports", message, remedy, origin)
            yield replace(placed, kind="service")

    def _process(
        self, name: str, role: ProcessRole, index: int, host: str, blocks: Iterable[PortBlock]
    ) -> Process:
        address = self._addresses.get(host, host)
        return Process(name, role, index, 0, host, address, (), self._ports.take(address, blocks))
