"""A node's GPUs and RDMA devices, as its kernel lists them."""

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
    """Gives each device's driver, and the link layer and Gb/s of its first active port."""
    found = {}
    for device in sorted(root.glob("*")):
        ports = [
            port for port in sorted(device.glob("ports/*")) if "ACTIVE" in text_of(port / "state")
        ]
        driver = device / "device" / "driver"
        found[device.name] = {
            "is_active": bool(ports),
            "link_layer": text_of(ports[0] / "link_layer") if ports else "",
            "rate": float(text_of(ports[0] / "rate").partition(" ")[0] or 0) if ports else 0,
            "driver": driver.resolve().name if driver.exists() else "",
        }
    return found


def gpu_order(kfd: Path = KFD_NODES, nvidia: Path = NVIDIA_GPUS) -> list[str]:
    """The PCI address of every GPU, in the order of HIP or CUDA outside any cgroup.

    It is empty for an AMD GPU that a cgroup hides.
    """
    if found := sorted(path.name for path in nvidia.glob("*")):
        return found
    for node in sorted(kfd.glob("[0-9]*"), key=lambda path: int(path.name)):
        values = {k: int(v) for k, v in re.findall(r"(\w+) (\d+)", text_of(node / "properties"))}
        if not values:
            found.append("")
        elif values.get("simd_count"):  # the other nodes are CPUs
            domain, at = values.get("domain", 0), values["location_id"]
            found.append(f"{domain:04x}:{at >> 8:02x}:{at >> 3 & 31:02x}.{at & 7}")
    return found


def step_gpus() -> Json:
    """The GPUs of this SLURM step, as numbered inside its cgroup and on the whole node."""

    def numbers(*names: str) -> list[int]:
        text = next(filter(None, map(os.environ.get, names)), "")
        is_usable = "SLURM_STEP_GPUS" in os.environ and re.fullmatch(r"\d+(,\d+)*", text)
        return [int(number) for number in text.split(",")] if is_usable else []

    return {
        "inside": numbers("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        "on_node": numbers("SLURM_STEP_GPUS"),
    }


def text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
