"""All that can be asked of a node before there is a plan."""

from __future__ import annotations

import os
import resource
import shutil
import sys

from orchestrator.node.agent.commands import Json, RefusedError
from orchestrator.node.agent.devices import gpu_order, rdma_devices, step_gpus
from orchestrator.node.agent.inspection import interface_of, own_address
from orchestrator.node.agent.processes import boot_id, labels
from orchestrator.node.agent.weights import hub_home, link_targets

LIMITS = {"nofile": resource.RLIMIT_NOFILE, "memlock": resource.RLIMIT_MEMLOCK}


def survey(host: str, interface: str | None, programs: list[str], model: list[str] | None) -> Json:
    """`model` is a folder's path here, and its path in a container."""
    address, problem = "", []
    try:
        address = own_address(host, interface)
    except RefusedError as refusal:
        problem = list(refusal.args)
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/opt/rocm/bin:/usr/sbin"
    return {
        "address": address,
        "address_problem": problem,
        "interface": interface_of(address) if address else None,
        "machine": boot_id(),
        "labels": labels(),
        "python": sys.version.split()[0],
        "limits": {name: resource.getrlimit(limit)[1] for name, limit in LIMITS.items()},
        "rdma": rdma_devices(),
        "programs": {name: path for name in programs if (path := shutil.which(name))},
        "gpu_order": gpu_order(),
        "step_gpus": step_gpus(),
        "hub_home": hub_home(),
        "hub_variables": [name for name in os.environ if name.startswith("HF_")],
        "link_targets": link_targets(*model) if model else {},
    }
