"""Lists a node's GPUs and RDMA devices, from the kernel's files."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from orchestrator.node.agent.commands import Json

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")
RDMA_DEVICES = Path("/sys/class/infiniband")


def rdma_devices(root: Path = RDMA_DEVICES) -> Json:
    """Return each RDMA device's driver, with the link layer and Gb/s of its first active port."""
    devices = {}
    for device in sorted(root.glob("*")):
        ports = sorted(device.glob("ports/*"))
        port = next((port for port in ports if "ACTIVE" in read_or_empty(port / "state")), None)
        driver = device / "device" / "driver"
        devices[device.name] = {
            "is_active": port is not None,
            "link_layer": read_or_empty(port / "link_layer") if port else "",
            "rate": float(read_or_empty(port / "rate").partition(" ")[0] or 0) if port else 0,
            "driver": driver.resolve().name if driver.exists() else "",
        }
    return devices


def gpu_order(kfd: Path = KFD_NODES, nvidia: Path = NVIDIA_GPUS) -> list[str]:
    """Return the PCI address of every GPU, in the order of HIP or CUDA outside any cgroup.

    An AMD GPU that a cgroup hides keeps its place in the list, with "" as its address.
    """
    addresses = sorted(path.name for path in nvidia.glob("*"))
    if addresses:
        return addresses
    for node in sorted(kfd.glob("[0-9]*"), key=lambda path: int(path.name)):
        pairs = re.findall(r"(\w+) (\d+)", read_or_empty(node / "properties"))
        properties = {name: int(value) for name, value in pairs}
        if not properties:
            addresses.append("")
        elif properties.get("simd_count"):  # The other nodes of the topology are CPUs.
            domain, location = properties.get("domain", 0), properties["location_id"]
            bus, device, function = location >> 8, location >> 3 & 31, location & 7
            addresses.append(f"{domain:04x}:{bus:02x}:{device:02x}.{function}")
    return addresses


def step_gpus() -> Json:
    """Return this SLURM step's GPUs, as numbered "inside" its cgroup and "on_node" as a whole.

    Both lists are empty outside a step that was given GPUs.
    """

    def numbers(*variables: str) -> list[int]:
        text = next(filter(None, map(os.environ.get, variables)), "")
        is_usable = "SLURM_STEP_GPUS" in os.environ and re.fullmatch(r"\d+(,\d+)*", text)
        return [int(number) for number in text.split(",")] if is_usable else []

    return {
        "inside": numbers("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        "on_node": numbers("SLURM_STEP_GPUS"),
    }


def read_or_empty(path: Path) -> str:
    """Return a file's text without the space around it, or "" if the file cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
