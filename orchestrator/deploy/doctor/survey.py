"""What a node says of itself, and what that adds to the cluster file."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.adapters.engines import engine_for
from orchestrator.deploy.doctor.fabric import RdmaDevice, fabric_of, lossless_class
from orchestrator.deploy.doctor.hardware import (
    GPU_FAULT,
    GPU_TOOLS,
    Gpu,
    in_runtime_order,
    read_gpus,
)
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.tenants import Tenant, tenants_in
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.loading.checkpoint import Checkpoint
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.plan import Model, Plan
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.yaml.node import YamlNode

DETECTED = "detected on the nodes"


@dataclass(frozen=True)
class Survey:
    address: str  # empty if `address_problem` says why there is none
    address_problem: list[str]  # a message and a remedy
    python: str
    limits: dict[str, int]  # hard ones; -1 is unlimited
    free_bytes: int
    rdma: dict[str, RdmaDevice]
    gpus: list[Gpu] | str  # those that may be used, as an engine counts them, or why none are known
    qos: str | None = None  # what nicctl printed, if it is installed
    interface: str | None = None  # the one that has the address
    # The numbers of a SLURM job's GPUs, for a process in the job's cgroup and for one outside it.
    gpus_inside: Sequence[int] = ()
    gpus_outside: Sequence[int] = ()
    machine: str = ""  # Two hosts that are one machine have the same.
    hub_home: str | None = None
    hub_variables: Sequence[str] = ()  # the names of those that are set
    link_targets: Mapping[str, str] = field(default_factory=dict)  # the host's path, by container's
    labels: Sequence[str] = ()  # of the supervisors that run on its machine

    @property
    def tenants(self) -> list[Tenant]:
        return list(tenants_in(self.labels, self.address))

    @property
    def arch(self) -> str | None:
        return None if isinstance(self.gpus, str) else next((g.arch for g in self.gpus), None)

    @property
    def gpu_memory_gib(self) -> float | None:
        """A node may also have a small GPU for its display, which no worker is given."""
        sizes = [] if isinstance(self.gpus, str) else [gpu.total_mib or 0 for gpu in self.gpus]
        return round(max(sizes, default=0) / 1024, 2) or None

    @property
    def lossless_class(self) -> dict[str, str]:
        return lossless_class(self.qos or "")


def survey(node: Node, cluster: Cluster, model: Model | None = None, *, hardware: bool) -> Survey:
    """`model` is given if it is to be mounted in a container."""
    found = node.call(
        "survey",
        host=node.network_name,
        interface=cluster.interface,
        programs=[*GPU_TOOLS, "nicctl"] if hardware else [],
        model=[model.host_folder, model.path] if model and model.host_folder else None,
    )
    programs, order, step = (found.pop(key) for key in ("programs", "gpu_order", "step_gpus"))
    found["rdma"] = {name: RdmaDevice(**device) for name, device in found["rdma"].items()}
    gpus = _read_gpus(node, [tool for tool in GPU_TOOLS if tool in programs])
    qos = _read_qos(node, programs["nicctl"], sudo=cluster.sudo) if "nicctl" in programs else None
    inside, outside = step["inside"], step["on_node"]
    if not isinstance(gpus, str):
        gpus, numbers = usable_gpus(gpus, order, inside)
        # SLURM's own numbers follow gres.conf, whose order need not be that of HIP or CUDA.
        outside = numbers if len(numbers) == len(outside) else outside
    return Survey(**found, gpus=gpus, qos=qos, gpus_inside=inside, gpus_outside=outside)


def usable_gpus(
    listed: list[Gpu], order: Sequence[str], mask: Sequence[int]
) -> tuple[list[Gpu], list[int]]:
    """The GPUs as an engine counts them and, if they are known, their numbers on the whole node."""
    known = in_runtime_order(listed, order)
    numbered = list((known or dict(enumerate(listed))).items())
    if mask and max(mask) < len(numbered):
        numbered = [numbered[index] for index in mask]
    return [gpu for _, gpu in numbered], [number for number, _ in numbered if known]


def _read_gpus(node: Node, tools: Sequence[str]) -> list[Gpu] | str:
    """Tries each tool, since a node may also have another vendor's or an outdated one."""
    partial: list[Gpu] = []
    problems = []
    for tool in tools:
        outputs = node.call("run_all", commands=GPU_TOOLS[tool])
        status, printed = outputs["memory"]
        if status or GPU_FAULT.search(printed):
            said = [line for line in printed.splitlines() if GPU_FAULT.search(line)]
            problems.append(f"{tool} failed: {said[0] if said else printed[-200:]}")
        elif not (gpus := read_gpus(tool, {name: text for name, (_, text) in outputs.items()})):
            problems.append(f"{tool} lists no GPU that orch can read: {printed[:200]!r}")
        elif gpus[0].arch:
            return gpus
        else:
            partial = partial or gpus
    return partial or "; ".join(problems) or f"there is no {' or '.join(GPU_TOOLS)}"


def _read_qos(node: Node, nicctl: str, *, sudo: bool) -> str:
    """Some releases of nicctl answer only root, and exit with 0 all the same."""
    argv = [nicctl, "show", "qos"]
    printed: str = node.call("run", argv=argv)[1]
    if sudo and not lossless_class(printed):
        printed = node.call("run", argv=["sudo", "-n", *argv])[1]
    return printed


def checkpoint_on(fleet: Fleet, answered: Container[str], plan: Plan) -> Checkpoint | None:
    """Reads it on one node that will load it. Preflight checks that the others have it whole."""
    host = next((rank.host for rank in plan.ranks if rank.host in answered), None)
    if not host or plan.is_mock:
        return None
    try:
        found = fleet[host].call("checkpoint", folder=plan.model.host_folder, name=plan.model.name)
    except RunError:  # Preflight reports a node that has stopped answering.
        return None
    return (
        Checkpoint(found["config"], f"{host}:{found['source']}", found["sizes"]) if found else None
    )


def lacks_traffic_class(plan: Plan) -> bool:
    """Whether the plan uses MoRI, and nothing tells MoRI the lossless class."""
    engine = engine_for(plan.engine, plan.engine_version)
    variables = {name for process in plan.ranks for name in process.env}
    modules = {name.partition(".")[0] for g in plan.groups for name in engine.needed_modules(g)}
    uses_mori = "mori" in modules or any(name.startswith("MORI_") for name in variables)
    return uses_mori and "MORI_RDMA_TC" not in variables


def filled(cluster: ClusterFile, surveys: Mapping[str, Survey], plan: Plan) -> ClusterFile:
    """Adds what the file leaves out, where every node agrees, and the GPUs' true memory."""
    spec, first = cluster.spec, next(iter(surveys.values()))
    changes: dict[str, Any] = {}
    if not spec.gpu_arch and all(found.arch == first.arch for found in surveys.values()):
        changes["gpu_arch"] = first.arch
    if sizes := [size for found in surveys.values() if (size := found.gpu_memory_gib)]:
        changes["gpu_memory_gib"] = min(sizes)
    fabric = fabric_of(first.rdma)
    if "rdma_devices" not in spec.model_fields_set and all(
        fabric_of(found.rdma) == fabric for found in surveys.values()
    ):
        changes["rdma_devices"] = fabric
    variables = {name for process in plan.ranks for name in process.env}
    env = {name: value for name, value in first.lossless_class.items() if name not in variables}
    is_shared = all(found.lossless_class == first.lossless_class for found in surveys.values())
    if is_shared and env and lacks_traffic_class(plan):
        changes["env"] = env | spec.env
        origins = YamlNode(
            {"env": YamlNode({k: YamlNode(v, DETECTED) for k, v in env.items()}, DETECTED)},
            DETECTED,
        )
        cluster = replace(cluster, node=origins.overlay(cluster.node))
    return replace(cluster, spec=spec.model_copy(update=changes))
