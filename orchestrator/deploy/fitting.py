"""Fits each process to its own node.

Like an address, what is added here may differ from node to node and from job to job. So it is no
setting, and a run that is resumed on other nodes is still the same run.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from orchestrator.adapters.containers import Runtime, runtime_of_process
from orchestrator.adapters.engines import engine_for
from orchestrator.deploy.doctor.survey import Survey
from orchestrator.spec.plan import Group, Key, Model, Plan, Process
from orchestrator.spec.schema.cluster import Cluster

HUB_VOLUME, HUB_MOUNT = "orch-huggingface", "/orch-huggingface"
_HUB_ACCESS = ("HF_TOKEN", "HF_ENDPOINT")
_OWN_CACHE = re.compile(r"HF_HOME|HUB_CACHE|/\.cache(/huggingface|[/:, ]*(ro|rw| |$))")
# This finds ORG/NAME after a flag such as --speculative-draft-model-path, or as a model in JSON.
_HUB_NAME = re.compile(r'(model|tokenizer)(-path)?( |": ?")\w[\w.-]*/[\w.-]+( |"|$)')


def fitted(plan: Plan, cluster: Cluster, surveys: Mapping[str, Survey]) -> Plan:
    groups: dict[str, Group] = {group.role: group for group in plan.groups}

    def fit(process: Process) -> Process:
        if not (node := surveys.get(process.host)):
            return process
        runtime = runtime_of_process(plan.container, cluster, process)
        if group := groups.get(process.role):
            env = _interface_env(plan, group, cluster, node) | process.env
            env |= _gpu_mask(plan, group, process, runtime, node)
            process = replace(process, env=dict(sorted(env.items())))
        if plan.container == "none" or not process.image:
            return process
        return _with_hub(_with_links(process, plan.model, runtime, node), plan.model, runtime, node)

    return replace(plan, processes=tuple(map(fit, plan.processes)))


def _interface_env(plan: Plan, group: Group, cluster: Cluster, node: Survey) -> dict[str, str]:
    """Without these, Gloo often offers loopback to the other nodes of its worker."""
    if cluster.interface or not node.interface or group.nodes == 1:
        return {}
    named = cluster.model_copy(update={"interface": node.interface})
    defaults = engine_for(plan.engine, plan.engine_version).defaults(group, plan.model, named)
    written = {setting.key for setting in group.settings if setting.origin.key}
    return {
        key.name: str(value)
        for key, value in defaults.items()
        if key.name.endswith("_SOCKET_IFNAME") and key not in written
    }


def _gpu_mask(
    plan: Plan, group: Group, process: Process, runtime: Runtime, node: Survey
) -> dict[str, str]:
    """Makes the plan's GPU 0 the first GPU of a SLURM job that has only part of the node."""
    numbers = list(node.gpus_outside if runtime.is_run_by_root else node.gpus_inside)
    # HIP applies CUDA's mask to what ROCR's leaves, so on AMD the engine's own mask still holds.
    name = "CUDA_VISIBLE_DEVICES" if runtime.cluster.is_nvidia else "ROCR_VISIBLE_DEVICES"
    if numbers == list(range(len(numbers))) or Key("env", name) in group.active:
        return {}
    if name in process.env:
        numbers = [number for index, number in enumerate(numbers) if index in process.gpus]
    elif plan.container == "none":  # it inherits SLURM's mask
        return {}
    return {name: ",".join(map(str, numbers))}


def _with_links(process: Process, model: Model, runtime: Runtime, node: Survey) -> Process:
    """Mounts what the model's links lead to, such as the blobs of Hugging Face's cache."""
    for target, source in sorted(node.link_targets.items()):
        if not _is_under(target, (mount.target for mount in runtime.mounts(model, process))):
            process = replace(process, node_mounts=(*process.node_mounts, (source, target, True)))
    return process


def _with_hub(process: Process, model: Model, runtime: Runtime, node: Survey) -> Process:
    """Gives the container the node's token and, if it downloads, a cache that outlives it."""
    downloads = process.kind == "rank" and (
        not model.host_folder or bool(_HUB_NAME.search(" ".join(process.argv)))
    )
    # Many sites' sudo refuses to pass a variable on, so it is asked to only where that is needed.
    if downloads or not runtime.cluster.sudo:
        names = (n for n in _HUB_ACCESS if n in node.hub_variables and n not in process.env)
        process = replace(process, node_variables=tuple(names))
    given = " ".join([*process.env, *runtime.cluster.mounts, *runtime.cluster.container_args])
    source = node.hub_home
    if runtime.is_run_by_root and not (source and "HF_HOME" in node.hub_variables):
        # Root would leave files in the user's default cache that the user could not replace.
        source = None if "HF_HUB_OFFLINE" in process.env else HUB_VOLUME
    if not (downloads and source) or _OWN_CACHE.search(given):
        return process
    mounts = (*process.node_mounts, (source, HUB_MOUNT, False))
    return replace(process, env=process.env | {"HF_HOME": HUB_MOUNT}, node_mounts=mounts)


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return any(map(PurePosixPath(path).is_relative_to, folders))
