"""Reads a node's GPUs and RDMA devices."""

from __future__ import annotations

import shutil
import threading
from pathlib import Path

from orchestrator.node.agent.amd_sensors import AmdGpu
from orchestrator.node.agent.commands import Json
from orchestrator.node.agent.devices import RDMA_DEVICES, gpu_order, step_gpus, text_of
from orchestrator.node.agent.nvidia_sensors import NvidiaGpus

PCI_DEVICES = Path("/sys/bus/pci/devices")

# Each column has the files of mlx5, bnxt_re and ionic, with the bytes that one count stands for.
_COUNTERS = {
    "sent_bytes": {
        "counters/port_xmit_data": 4, "hw_counters/tx_bytes": 1,
        "hw_counters/tx_rdma_ucast_bytes": 1,
    },
    "received_bytes": {
        "counters/port_rcv_data": 4, "hw_counters/rx_bytes": 1,
        "hw_counters/rx_rdma_ucast_bytes": 1,
    },
}  # fmt: skip
# No driver has one total. Each of these counts a different cause for sending a packet again.
_RETRANSMISSIONS = (
    "roce_adp_retrans", "local_ack_timeout_err", "packet_seq_err", "to_retransmits",
    "seq_err_naks_rcvd", "tx_rdma_retx_pkts",
)  # fmt: skip


class Sensors:
    def __init__(
        self, buses: list[str] | None = None, pci: Path = PCI_DEVICES, rdma: Path = RDMA_DEVICES
    ) -> None:
        devices = [pci / bus for bus in (gpu_order() if buses is None else buses) if bus]
        self._amd = [AmdGpu(path) for path in devices if (path / "mem_info_vram_used").exists()]
        self._nvidia = NvidiaGpus() if not self._amd and shutil.which("nvidia-smi") else None
        self._rdma, self._reading = rdma, threading.Lock()

    def read(self) -> Json:
        with self._reading:
            amd = dict(enumerate(gpu.read() for gpu in self._amd))
            return {"gpus": _of_this_job(self._nvidia.read() if self._nvidia else amd)}

    def counters(self, rdma_devices: list[str]) -> Json:
        return {
            "gpus": _of_this_job(dict(enumerate(gpu.errors() for gpu in self._amd))),
            "nics": {name: _counters(self._rdma / name) for name in rdma_devices},
        }


def _of_this_job(gpus: dict[int, dict[str, float]]) -> dict[int, dict[str, float]]:
    """Numbers the GPUs as an engine in this job counts them."""
    mask = step_gpus()["inside"]
    return dict(enumerate(gpus[n] for n in mask)) if mask and gpus.keys() >= set(mask) else gpus


def _counters(device: Path) -> dict[str, int]:
    port = min(device.glob("ports/*"), default=device)
    found: dict[str, int] = {}
    for column, files in _COUNTERS.items():
        counts = ((text_of(port / name), unit) for name, unit in files.items())
        found.update([(column, int(text) * unit) for text, unit in counts if text.isdecimal()][:1])
    texts = [text_of(port / "hw_counters" / name) for name in _RETRANSMISSIONS]
    if resent := [int(text) for text in texts if text.isdecimal()]:
        found["retransmissions"] = sum(resent)
    return found
