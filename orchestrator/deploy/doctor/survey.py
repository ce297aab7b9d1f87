"""Asks each node about its address and its hardware, and sums the answers up for the compiler."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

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
from orchestrator.spec.plan import Model, Plan
from orchestrator.spec.plan.facts import HostFacts, NodeFacts
from orchestrator.spec.schema.cluster import Cluster

T = TypeVar("T")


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

    @property
    def host_facts(self) -> HostFacts:
        return HostFacts(
            interface=self.interface,
            gpus_inside=tuple(self.gpus_inside),
            gpus_outside=tuple(self.gpus_outside),
            hub_home=self.hub_home,
            hub_variables=tuple(self.hub_variables),
            link_targets=self.link_targets,
        )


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


def gather_facts(
    fleet: Fleet, surveys: Mapping[str, Survey | RunError], plan: Plan, *, simulated: bool
) -> NodeFacts:
    """Return the compiler's facts about the hosts that answered the survey.

    `plan` was compiled without facts, and says which model to look for and whether GPUs are used.
    A simulation needs only the hosts' addresses.
    """
    answers = {host: answer for host, answer in surveys.items() if isinstance(answer, Survey)}
    addresses = {host: answer.address for host, answer in answers.items() if answer.address}
    if simulated:
        return NodeFacts(addresses)
    return replace(
        common_hardware(list(answers.values()) if plan.uses_gpus else []),
        addresses=addresses,
        hosts={host: answer.host_facts for host, answer in answers.items()},
        checkpoint=_read_checkpoint(fleet, answers, plan),
    )


def common_hardware(surveys: Sequence[Survey]) -> NodeFacts:
    """Return the facts about GPUs and RDMA on which all the surveys agree."""
    memory_sizes = [survey.gpu_memory_gib for survey in surveys if survey.gpu_memory_gib]
    return NodeFacts(
        gpu_arch=_common_value(survey.arch for survey in surveys),
        gpu_memory_gib=min(memory_sizes, default=None),
        rdma_devices=_common_value(tuple(fabric_of(survey.rdma)) for survey in surveys),
        traffic_class=_common_value(survey.lossless_class for survey in surveys) or {},
    )


def _common_value(values: Iterable[T]) -> T | None:
    """Return the value that all the values equal, or None if they differ or there are none."""
    values = list(values)
    return values[0] if values and all(value == values[0] for value in values) else None


def _read_checkpoint(fleet: Fleet, answered: Container[str], plan: Plan) -> Checkpoint | None:
    """Read the model's config and sizes on the first answering host that will load the model.

    Preflight checks later that the other hosts have the whole model too.
    """
    host = next((rank.host for rank in plan.ranks if rank.host in answered), None)
    if not host or plan.is_mock:
        return None
    try:
        reply = fleet[host].call("checkpoint", folder=plan.model.host_folder, name=plan.model.name)
    except RunError:  # Preflight reports a node that has stopped answering.
        return None
    if not reply:
        return None
    return Checkpoint(reply["config"], f"{host}:{reply['source']}", reply["sizes"])
