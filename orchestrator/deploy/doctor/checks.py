"""Judges what one node has reported against what is needed of it. Nothing here does I/O."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.engines.rules import BNXT_SEND_QUEUE, SEND_QUEUE, SEND_QUEUE_REMEDY
from orchestrator.deploy.doctor.fabric import RdmaDevice
from orchestrator.deploy.doctor.findings import Check, CheckStatus
from orchestrator.deploy.doctor.hardware import GPU_FAULT, Gpu
from orchestrator.deploy.doctor.survey import Survey
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.schema.cluster import Cluster

GIB = 1 << 30
# A GPU counts as in use if its used memory is above both of these.
IDLE_GPU_MIB = 2048
IDLE_GPU_FRACTION = 0.03
LEAST_DISK = 64 << 20
COMFORTABLE_DISK = 2 * GIB
_DUMMY_WEIGHT_FLAGS = ("load-format", "load-dummy")


@dataclass(frozen=True)
class Needs:
    """What a node must have. Without a topology, that is whatever the cluster file claims."""

    gpus: tuple[int, ...]
    rdma_devices: list[str]
    open_files: int
    has_own_limits: bool  # True if the container runtime sets the resource limits itself
    own_gpus: tuple[int, ...] = ()  # the GPUs that the deployment's own running workers hold


def judge_survey(survey: Survey, needs: Needs, cluster: Cluster) -> Iterator[Check]:
    """Check a node's Python, address, GPUs, RDMA devices, limits and free disk space."""
    yield Check("python", "ok", survey.python)
    if survey.address:
        yield Check("address", "ok", survey.address)
    else:
        yield Check("address", "failed", *survey.address_problem)
    if needs.gpus:
        yield _judge_gpus(survey, needs, cluster.gpu_arch)
    if needs.rdma_devices:
        yield _judge_rdma(survey.rdma, needs.rdma_devices)
    yield _judge_limits(survey.limits, needs)
    free = f"{survey.free_bytes / GIB:.1f} GiB free in {cluster.work_dir}"
    if survey.free_bytes >= COMFORTABLE_DISK:
        yield Check("disk", "ok", free)
    else:
        status: CheckStatus = "failed" if survey.free_bytes < LEAST_DISK else "warning"
        yield Check(
            "disk",
            status,
            f"only {free}",
            "Free some space, or set work_dir in the cluster file to a larger disk.",
        )


def _judge_gpus(survey: Survey, needs: Needs, arch: str | None) -> Check:
    gpus = survey.gpus
    wanted = needs.gpus
    if isinstance(gpus, str):
        return _judge_unread_gpus(gpus)
    if len(gpus) <= max(wanted):
        remedy = "Fix gpus_per_node in the cluster file. Under SLURM, request the GPUs with gres."
        return Check("gpus", "failed", f"it shows {len(gpus)} GPUs, not {max(wanted) + 1}", remedy)
    if arch and survey.arch and arch != survey.arch:
        return Check(
            "gpus",
            "failed",
            f"its GPUs are {survey.arch}, not {arch}",
            "Fix gpu_arch in the cluster file.",
        )
    others = {number: gpus[number] for number in wanted if number not in needs.own_gpus}
    if held := held_gpus(others):
        remedy = (
            "Ask the owner of that process to stop it, or use another host. orch stops only what "
            "it started."
        )
        return Check("gpus", "failed", held, remedy)
    if unknown := [str(number) for number, gpu in others.items() if gpu.used_mib is None]:
        return Check("gpus", "warning", f"the free memory of GPU {', '.join(unknown)} is unknown")
    return Check("gpus", "ok", f"{len(gpus)} x {survey.arch or 'unknown architecture'}")


def held_gpus(gpus: Mapping[int, Gpu]) -> str:
    """Say which of these GPUs are in use and by what, or return "" if all are idle."""
    busy = {number: gpu for number, gpu in gpus.items() if _is_busy(gpu)}
    if not busy:
        return ""
    gib = sum(gpu.used_mib or 0 for gpu in busy.values()) / 1024
    holders = ", ".join(_holders(list(busy.values()))) or "a process that is hidden from you"
    return f"{gib:.0f} GiB of GPU {', '.join(map(str, busy))} is in use by {holders}"


def _judge_unread_gpus(why: str) -> Check:
    if GPU_FAULT.search(why):
        return Check(
            "gpus", "failed", why, "Ask an administrator to reset the node, or use another host."
        )
    if "No devices were found" in why:
        return Check("gpus", "failed", "it shows no GPU", "Under SLURM, request GPUs with gres.")
    return Check("gpus", "not run", why, "The number of GPUs and their free memory are not known.")


def _is_busy(gpu: Gpu) -> bool:
    return (gpu.used_mib or 0) > max(IDLE_GPU_MIB, IDLE_GPU_FRACTION * (gpu.total_mib or 0))


def _holders(gpus: Sequence[Gpu]) -> list[str]:
    """Name the few processes that hold the most memory on these GPUs, the largest first.

    The tools also list processes that only have a GPU open, and those are left out.
    """
    sizes: Counter[str] = Counter()
    for name, size in (holder for gpu in gpus for holder in gpu.holders if holder.size != 0):
        sizes[name] += size or 0
    return [name for name, _ in sizes.most_common(8)]


def _judge_rdma(present: Mapping[str, RdmaDevice], wanted: list[str]) -> Check:
    if missing := [name for name in wanted if name not in present]:
        remedy = (
            f"Fix rdma_devices in the cluster file. The host has: {', '.join(present) or 'none'}."
        )
        return Check("rdma", "failed", f"it has no RDMA device {', '.join(missing)}", remedy)
    if down := [name for name in wanted if not present[name].is_active]:
        remedy = "See `rdma link` there, or use another host."
        return Check("rdma", "failed", f"{', '.join(down)} has no active port", remedy)
    links = {present[name].link: name for name in reversed(wanted)}
    if len(links) > 1:
        listed = ", and ".join(f"{name} is {link}" for link, name in links.items())
        return Check("rdma", "warning", listed, "List the devices of one fabric in rdma_devices.")
    return Check("rdma", "ok", f"{len(wanted)} active")


def _judge_limits(limits: Mapping[str, int], needs: Needs) -> Check:
    remedy = (
        "Ask an administrator to raise the limit in /etc/security/limits.conf or, under SLURM, "
        "for slurmd."
    )
    if needs.has_own_limits:
        return Check("limits", "ok", "set by the container runtime")
    if 0 <= limits["nofile"] < needs.open_files:
        message = f"it allows {limits['nofile']} open files, and the sweep needs {needs.open_files}"
        return Check("limits", "failed", message, remedy)
    if needs.rdma_devices and 0 <= limits["memlock"] < 16 * GIB:
        message = f"it allows {limits['memlock'] >> 20} MiB of locked memory, too little for RDMA"
        return Check("limits", "failed", message, remedy)
    return Check("limits", "ok", f"{limits['nofile']} files")


def loads_weights(plan: Plan, host: str) -> bool:
    """Return whether a worker on this host reads the model's weights, not dummy ones."""
    engine = engine_for(plan.engine, plan.engine_version)
    dummy_roles = {
        group.role
        for group in plan.groups
        for key, setting in group.active.items()
        if key.name.replace("_", "-") in _DUMMY_WEIGHT_FLAGS
        and engine.is_benchmark_only(key, setting.value)
    }
    ranks = [rank for rank in plan.ranks if rank.host == host] or plan.ranks
    return not plan.is_mock and any(rank.role not in dummy_roles for rank in ranks)


def judge_model(folder: str, report: Mapping[str, Any], *, needs_weights: bool = True) -> Check:
    """Check that the model's folder is complete, given the agent's `report` on that folder.

    Without `needs_weights`, only the config has to be there.
    """
    remedy = "Download it again, or fix model_dir."
    if report["unreadable"]:
        return Check("model", "not run", f"cannot read {folder}: {report['unreadable']}")
    for key, fault in (("missing", "lacks"), ("short", "has only a part of")):
        names = report[key]
        if not needs_weights:
            names = [name for name in names if name.startswith(("config", "everything"))]
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            return Check(
                "model", "failed", f"{folder} {fault} {', '.join(names[:3])}{more}", remedy
            )
    if not needs_weights:
        return Check("model", "ok", "has its config, and no weights are loaded")
    return Check("model", "ok", f"{report['bytes'] / GIB:.1f} GiB")


def judge_traffic_class(survey: Survey) -> Iterator[Check]:
    """Warn that MoRI gets no lossless traffic class, if this node's NICs should have one."""
    drivers = {device.driver for device in survey.rdma.values()}
    if survey.qos is None or (drivers and not any("ionic" in driver for driver in drivers)):
        return
    remedy = "Set MORI_RDMA_TC and MORI_IO_TC under env in the cluster file"
    if value := survey.lossless_class.get("MORI_RDMA_TC"):
        message = (
            f"its lossless traffic class is {value}, but another host's differs, so orch sets none"
        )
        yield Check("qos", "warning", message, f"{remedy}.")
    else:
        output = " ".join(survey.qos.split())[-200:]
        message = f"MoRI gets no lossless traffic class, as `nicctl show qos` gave none: {output}"
        yield Check("qos", "warning", message, f'{remedy}, or "sudo: true" if nicctl needs root.')


def judge_send_queue(
    survey: Survey, devices: Sequence[str], processes: Sequence[Process]
) -> Iterator[Check]:
    """Warn if a process asks for a deeper send queue than the node's Broadcom NICs allow.

    Planning catches this if a NIC's name has "bnxt". This check finds renamed NICs by their driver.
    """
    renamed = [
        name
        for name, device in survey.rdma.items()
        if name in devices and "bnxt" in device.driver and "bnxt" not in name
    ]
    depths = (process.env.get(SEND_QUEUE.name, "") for process in processes)
    depth = max((int(text) for text in depths if text.isdecimal()), default=0)
    if renamed and depth > BNXT_SEND_QUEUE:
        message = (
            f"{SEND_QUEUE} is {depth}, and {renamed[0]} is a Broadcom NIC, "
            f"which allows about {BNXT_SEND_QUEUE}"
        )
        yield Check("rdma", "warning", message, SEND_QUEUE_REMEDY)
