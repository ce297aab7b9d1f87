"""Reads what amd-smi, rocm-smi and nvidia-smi print."""

import contextlib
import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

MIB = 1 << 20

# Each name's program is the first word. The first tool that is understood on a node is used.
GPU_TOOLS: dict[str, dict[str, list[str]]] = {
    "amd-smi": {
        "asic": ["amd-smi", "static", "--asic", "--bus", "--json"],
        "memory": ["amd-smi", "metric", "--mem-usage", "--json"],
        "holders": ["amd-smi", "process", "--json"],
    },
    "rocm-smi": {
        "memory": ["rocm-smi", "--showproductname", "--showbus", "--showmeminfo", "vram", "--json"],
        "holders": ["rocm-smi", "--showpids", "--json"],
    },
    "nvidia-smi": {
        "memory": [
            "nvidia-smi",
            "--query-gpu=compute_cap,memory.total,memory.used,pci.bus_id",
            "--format=csv,noheader,nounits",
        ],
        "holders": [
            "nvidia-smi",
            "--query-compute-apps=gpu_bus_id,used_memory,pid,process_name",
            "--format=csv,noheader,nounits",
        ],
    },
}

# nvidia-smi prints one of these for a GPU that has failed, whatever its exit status.
GPU_FAULT = re.compile(r"Unable to determine the device handle.*|GPU is lost|GPU requires reset")

Outputs = Mapping[str, str]
_MISREAD = (LookupError, TypeError, AttributeError, ValueError)


class Holder(NamedTuple):
    name: str  # with its pid
    size: int | None  # in the tool's own unit, if it is known


@dataclass(frozen=True)
class Gpu:
    arch: str | None
    total_mib: int | None
    used_mib: int | None
    bus: str = ""  # its PCI address
    holders: tuple[Holder, ...] = ()


def read_gpus(tool: str, outputs: Outputs) -> list[Gpu] | None:
    """Gives None for output of a shape that it does not know."""
    read, read_holders = _READERS[tool]
    try:
        gpus = read(outputs)
    except _MISREAD:
        return None
    held: list[tuple[int, Holder]] = []
    with contextlib.suppress(*_MISREAD):  # with no process, some releases print a sentence instead
        held = list(read_holders(outputs["holders"], gpus))
    return [
        replace(gpu, holders=tuple(holder for at, holder in held if at == number))
        for number, gpu in enumerate(gpus)
    ]


def in_runtime_order(gpus: Sequence[Gpu], order: Sequence[str]) -> dict[int, Gpu] | None:
    """The GPUs by their numbers in `order`, or None if the tool and the kernel do not agree."""
    by_bus = {gpu.bus: gpu for gpu in gpus}
    found = {number: by_bus[bus] for number, bus in enumerate(order) if bus and bus in by_bus}
    # Either may list GPUs that a cgroup hides from the other.
    expected = min(len(gpus), len(list(filter(None, order))))
    return found if len(by_bus) == len(gpus) and 0 < len(found) == expected else None


def _json(output: str) -> Any:
    """The tools may print warnings before it."""
    start = re.search(r"^\s*[\[{]", output, re.MULTILINE)
    return json.JSONDecoder().raw_decode(output[start.end() - 1 if start else 0 :])[0]


def _number(value: object, unit: int = 1) -> int | None:
    """Reads a number, with or without a map around it. The tools print N/A for what they lack."""
    text = str(value.get("value") if isinstance(value, dict) else value)
    return int(text) // unit if text.isdecimal() else None


def _bus(text: str) -> str:
    return text.lower()[-len("0000:00:00.0") :]  # nvidia-smi's domain has eight digits


def _arch(text: object) -> str | None:
    # Some releases print a last digit that follows a 0 as two decimal ones: gfx9010 for gfx90a.
    if found := re.fullmatch(r"(gfx(?:9|1\d)0)(0\d|1[0-5])", str(text)):
        return f"{found[1]}{int(found[2]):x}"
    return text if isinstance(text, str) and re.fullmatch(r"gfx[0-9a-f]{3,4}", text) else None


def _amd_rows(output: str) -> list[Any]:
    document = _json(output)
    return list(document.get("gpu_data", [document]) if isinstance(document, dict) else document)


def _amd_smi_gpus(outputs: Outputs) -> list[Gpu]:
    def part(row: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        return {} if row.get(key, "N/A") == "N/A" else row[key]

    static = {row["gpu"]: row for row in _amd_rows(outputs["asic"])}
    return [
        Gpu(
            _arch(part(static[row["gpu"]], "asic").get("target_graphics_version")),
            _number(part(row, "mem_usage").get("total_vram")),
            _number(part(row, "mem_usage").get("used_vram")),
            _bus(part(static[row["gpu"]], "bus").get("bdf", "")),
        )
        for row in _amd_rows(outputs["memory"])
    ]


def _amd_smi_holders(output: str, gpus: Sequence[Gpu]) -> Iterator[tuple[int, Holder]]:
    for number, row in enumerate(_amd_rows(output)):
        # Before ROCm 6.2, the list has another name, or its one process stands in the row itself.
        for each in row.get("process_list") or row.get("values") or [row]:
            if isinstance(info := each["process_info"], dict):
                size = _number(info.get("memory_usage", {}).get("vram_mem"))
                yield number, Holder(f"{info['name']} (pid {info['pid']})", size)


def _rocm_smi_gpus(outputs: Outputs) -> list[Gpu]:
    return [
        Gpu(
            _arch(card.get("GFX Version")),
            _number(card.get("VRAM Total Memory (B)"), MIB),
            _number(card.get("VRAM Total Used Memory (B)"), MIB),
            _bus(card.get("PCI Bus", "")),
        )
        for name, card in _json(outputs["memory"]).items()
        if name.startswith("card")
    ]


def _rocm_smi_holders(output: str, gpus: Sequence[Gpu]) -> Iterator[tuple[int, Holder]]:
    """It does not say which GPUs a process is on, so each is given to all."""
    for key, row in _json(output)["system"].items():
        if key.startswith("PID"):
            name, _, size, *_ = row.rsplit(", ", 4)
            holder = Holder(f"{name} (pid {key[3:]})", _number(size))
            yield from ((number, holder) for number in range(len(gpus)))


def _rows(output: str) -> list[list[str]]:
    return [row for row in csv.reader(output.splitlines(), skipinitialspace=True) if row[1:]]


def _nvidia_gpus(outputs: Outputs) -> list[Gpu]:
    def arch(capability: str) -> str | None:
        return f"sm{capability.replace('.', '')}" if capability[:1].isdecimal() else None

    return [
        Gpu(arch(capability), _number(total), _number(used), _bus("".join(bus)))
        for capability, total, used, *bus in _rows(outputs["memory"])
    ]


def _nvidia_holders(output: str, gpus: Sequence[Gpu]) -> Iterator[tuple[int, Holder]]:
    for bus, size, pid, *name in _rows(output):
        holder = Holder(f"{', '.join(name)} (pid {pid})", _number(size))
        yield from ((number, holder) for number, gpu in enumerate(gpus) if gpu.bus == _bus(bus))


_HolderReader = Callable[[str, Sequence[Gpu]], Iterator[tuple[int, Holder]]]
_READERS: dict[str, tuple[Callable[[Outputs], list[Gpu]], _HolderReader]] = {
    "amd-smi": (_amd_smi_gpus, _amd_smi_holders),
    "rocm-smi": (_rocm_smi_gpus, _rocm_smi_holders),
    "nvidia-smi": (_nvidia_gpus, _nvidia_holders),
}
