"""The flags and ports that join the processes of a vLLM worker with several nodes or DP ranks."""

from orchestrator.adapters.wiring import Flags, PortBlock
from orchestrator.spec.plan import Group, Key, Process, Worker
from orchestrator.spec.schema.cluster import Ports

# With this flag, each node takes requests for its own DP ranks.
HYBRID_BALANCING = Key("flag", "data-parallel-hybrid-lb")
# With this flag, each DP rank is a process of its own, and takes requests.
EXTERNAL_BALANCING = Key("flag", "data-parallel-external-lb")


def dp_ranks_per_node(group: Group) -> int:
    """Return how many DP ranks each node of a worker holds, or 0 if a DP rank spans nodes."""
    return group.shape.dp // group.nodes if group.shape.dp % group.nodes == 0 else 0


def has_process_per_dp_rank(group: Group) -> bool:
    return EXTERNAL_BALANCING in group.active and bool(dp_ranks_per_node(group))


def is_balanced_outside(group: Group) -> bool:
    """Return True if the router, and not the worker's leader, spreads requests over its nodes."""
    return HYBRID_BALANCING in group.active or EXTERNAL_BALANCING in group.active


def dp_ranks_per_server(group: Group) -> int:
    """Return how many DP ranks stand behind each of a worker's processes that take requests."""
    if has_process_per_dp_rank(group):
        return 1
    return dp_ranks_per_node(group) if is_balanced_outside(group) else group.shape.dp


def rendezvous_ports(group: Group, first: Ports) -> list[PortBlock]:
    """Return the ports to reserve on a worker's rank 0, at which its other processes join it.

    `first` has the cluster's preferred port numbers.
    """
    if group.nodes == 1 and not is_balanced_outside(group):
        return []
    offsets = {"rendezvous": 0}
    if group.shape.dp > 1 and not dp_ranks_per_node(group):
        offsets["dp"] = 1  # --master-port has the first port, so DP needs another.
    return [PortBlock(first.rendezvous, offsets)]


def rank_flags(worker: Worker, rank: Process) -> Flags:
    """Return the flags that tell one process its place in its worker, and where the leader is."""
    group = worker.group
    leader = worker.leader
    port = leader.ports.get("rendezvous")
    if not port:
        return {}
    coordinator: Flags = {
        "data-parallel-address": leader.address,
        "data-parallel-rpc-port": leader.ports.get("dp", port),
    }
    if has_process_per_dp_rank(group):
        return {"data-parallel-rank": rank.rank} | coordinator
    if local_size := dp_ranks_per_node(group):
        # On the leader, even a start rank of 0 asks for an outside load balancer.
        needs_start_rank = rank.rank > 0 or HYBRID_BALANCING in group.active
        return {
            "data-parallel-size-local": local_size,
            "data-parallel-start-rank": rank.rank * local_size if needs_start_rank else None,
            **coordinator,
        }
    flags: Flags = {
        "nnodes": group.nodes,
        "node-rank": rank.rank,
        "master-addr": leader.address,
        "master-port": port,
    }
    return flags | coordinator if group.shape.dp > 1 else flags
