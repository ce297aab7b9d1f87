"""These flags join the processes of a vLLM worker that has several nodes or DP ranks."""

from orchestrator.adapters.wiring import Flags, PortBlock
from orchestrator.spec.plan import Group, Key, Process, Worker
from orchestrator.spec.schema.cluster import Ports

# With this flag each node takes requests for its own DP ranks.
HYBRID_BALANCING = Key("flag", "data-parallel-hybrid-lb")
# With this one each DP rank is a process of its own, which takes requests.
EXTERNAL_BALANCING = Key("flag", "data-parallel-external-lb")


def replicas_on_a_node(group: Group) -> int:
    """Returns how many DP ranks a node holds, which is 0 if one needs several nodes."""
    return group.shape.dp // group.nodes if group.shape.dp % group.nodes == 0 else 0


def has_own_processes(group: Group) -> bool:
    return EXTERNAL_BALANCING in group.active and bool(replicas_on_a_node(group))


def is_balanced_outside(group: Group) -> bool:
    return HYBRID_BALANCING in group.active or EXTERNAL_BALANCING in group.active


def replicas_in_a_server(group: Group) -> int:
    """Returns how many DP ranks stand behind a process that takes requests."""
    if has_own_processes(group):
        return 1
    return replicas_on_a_node(group) if is_balanced_outside(group) else group.shape.dp


def rendezvous_ports(group: Group, first: Ports) -> list[PortBlock]:
    if group.nodes == 1 and not is_balanced_outside(group):
        return []
    needs_both = group.shape.dp > 1 and not replicas_on_a_node(group)
    return [PortBlock(first.rendezvous, {"rendezvous": 0} | ({"dp": 1} if needs_both else {}))]


def rank_flags(worker: Worker, rank: Process) -> Flags:
    group, leader = worker.group, worker.leader
    if not (port := leader.ports.get("rendezvous")):
        return {}
    coordinator: Flags = {
        "data-parallel-address": leader.address,
        "data-parallel-rpc-port": leader.ports.get("dp", port),
    }
    if has_own_processes(group):
        return {"data-parallel-rank": rank.rank} | coordinator
    if local := replicas_on_a_node(group):
        # On the leader, even a start rank of 0 asks for an outside load balancer.
        first = rank.rank * local if rank.rank or HYBRID_BALANCING in group.active else None
        return {"data-parallel-size-local": local, "data-parallel-start-rank": first} | coordinator
    flags: Flags = {"nnodes": group.nodes, "node-rank": rank.rank}
    flags |= {"master-addr": leader.address, "master-port": port}
    return flags | (coordinator if group.shape.dp > 1 else {})
