"""What the amdgpu driver says of one GPU, in the files of its PCI device."""

from __future__ import annotations

import contextlib
import re
import struct
from pathlib import Path

from orchestrator.node.agent.devices import text_of

# gpu_metrics has a count of samples, and then how many of those each cause held the clock down in:
# the host's alarm, power, and the heat of the chip, the regulators and the memory.
_RESIDENCIES_AT = {(1, 6): 32, (1, 7): 40, (1, 8): 40}
_TAGGED, _RESIDENCY_IDS = (1, 9), range(9, 15)
_UNSUPPORTED = (0xFFFF_FFFF, 0xFFFF_FFFF_FFFF_FFFF)


class AmdGpu:
    def __init__(self, device: Path) -> None:
        self._device = device
        self._before: list[int] = []
        self._hwmon = next(device.glob("hwmon/*"), device)

    def errors(self) -> dict[str, float]:
        """It never reads xgmi_error, since that would clear it."""
        found = re.search(r"ue: (\d+)", text_of(self._device / "ras/umc_err_count"))
        return {"ecc_errors": int(found[1])} if found else {}

    def read(self) -> dict[str, float]:
        hwmon, device = self._hwmon, self._device
        found = {
            "power_w": _number(1e6, hwmon / "power1_input", hwmon / "power1_average"),
            "clock_mhz": _number(1e6, hwmon / "freq1_input"),
            "temperature_c": _number(1e3, hwmon / "temp2_input", hwmon / "temp1_input"),
            "busy": _number(100, device / "gpu_busy_percent"),
            "memory_gib": _number(1 << 30, device / "mem_info_vram_used"),
        }
        return {**{k: v for k, v in found.items() if v is not None}, **self._throttling()}

    def _throttling(self) -> dict[str, float]:
        """Gives the share of the time since the last reading."""
        before, self._before = self._before, _residencies(self._device / "gpu_metrics")
        if not (before and self._before):
            return {}
        samples, alarm, power, *heat = (new - old for new, old in zip(self._before, before))
        if samples <= 0 or min(alarm, power, *heat) < 0:
            return {}
        return {"power_capped": power / samples, "throttled": max(alarm, *heat) / samples}


def _number(unit: float, *paths: Path) -> float | None:
    return next((int(text) / unit for text in map(text_of, paths) if text.isdecimal()), None)


def _residencies(path: Path) -> list[int]:
    """It is empty for a version of the table that has none, or that is not known."""
    with contextlib.suppress(OSError, LookupError, struct.error):
        table = path.read_bytes()
        version = (table[2], table[3])
        if version == _TAGGED:
            found = list(map(_tagged(table).__getitem__, _RESIDENCY_IDS))
        else:
            found = list(struct.unpack_from("<6I", table, _RESIDENCIES_AT[version]))
        return [] if any(value in _UNSUPPORTED for value in found) else found
    return []


def _tagged(table: bytes) -> dict[int, int]:
    """Each entry is a tag with its count, id and type, followed by its values."""
    found, at = {}, 8
    for _ in range(struct.unpack_from("<i", table, 4)[0]):
        (tag,) = struct.unpack_from("<Q", table, at)
        size = 1 << ((tag >> 20 & 15) // 2)
        found[tag >> 10 & 1023] = int.from_bytes(table[at + 8 : at + 8 + size], "little")
        at += 8 + size * (tag & 1023)
    return found
