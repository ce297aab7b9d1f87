"""Parses the GPUs, and the processes that hold them, from amd-smi, rocm-smi and nvidia-smi."""

import contextlib
import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

MIB = 1 << 20

# The commands to run for each tool. On a node, the first tool whose output is understood is used.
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

Outputs = Mapping[str, str]  # what each of a tool's commands printed, by its name in GPU_TOOLS
_PARSE_ERRORS = (LookupError, TypeError, AttributeError, ValueError)


class Holder(NamedTuple):
    """A process that has memory on a GPU."""

    name: str  # the process's name, followed by its pid
    size: int | None  # in the tool's own unit, if it is known


@dataclass(frozen=True)
class Gpu:
    arch: str | None
    total_mib: int | None
    used_mib: int | None
    bus: str = ""  # its PCI address
    holders: tuple[Holder, ...] = ()


def read_gpus(tool: str, outputs: Outputs) -> list[Gpu] | None:
    """Parse the outputs of a tool such as amd-smi into GPUs, or return None if that fails."""
    read, read_holders = _READERS[tool]
    try:
        gpus = read(outputs)
    except _PARSE_ERRORS:
        return None
    held: list[tuple[int, Holder]] = []
    # If no process runs, some releases print a sentence in the place of the list.
    with contextlib.suppress(*_PARSE_ERRORS):
        held = list(read_holders(outputs["holders"], gpus))
    return [
        replace(gpu, holders=tuple(holder for gpu_number, holder in held if gpu_number == number))
        for number, gpu in enumerate(gpus)
    ]


def in_runtime_order(gpus: Sequence[Gpu], order: Sequence[str]) -> dict[int, Gpu] | None:
    """Number the GPUs as HIP or CUDA does, given the PCI addresses in that `order`.

    Return None if the GPUs from the vendor's tool do not match those addresses.
    """
    by_bus = {gpu.bus: gpu for gpu in gpus}
    by_number = {number: by_bus[bus] for number, bus in enumerate(order) if bus and bus in by_bus}
    # The tool and the kernel may each list GPUs that a cgroup hides from the other.
    expected = min(len(gpus), len(list(filter(None, order))))
    return by_number if len(by_bus) == len(gpus) and 0 < len(by_number) == expected else None


def _json(output: str) -> Any:
    """Parse the JSON in a tool's output, skipping any warnings that are printed before it."""
    start = re.search(r"^\s*[\[{]", output, re.MULTILINE)
    return json.JSONDecoder().raw_decode(output[start.end() - 1 if start else 0 :])[0]


def _number(value: object, unit: int = 1) -> int | None:
    """Read a number, bare or as {"value": N}, and divide it by `unit`. Return None for "N/A"."""
    text = str(value.get("value") if isinstance(value, dict) else value)
    return int(text) // unit if text.isdecimal() else None


def _bus(text: str) -> str:
    return text.lower()[-len("0000:00:00.0") :]  # nvidia-smi prints the domain with 8 digits.


def _arch(text: object) -> str | None:
    """Return an AMD architecture such as "gfx942", or None if the text names none."""
    # Some releases print the last hex digit in decimal if it follows a 0: gfx9010 for gfx90a.
    if match := re.fullmatch(r"(gfx(?:9|1\d)0)(0\d|1[0-5])", str(text)):
        return f"{match[1]}{int(match[2]):x}"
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
        for entry in row.get("process_list") or row.get("values") or [row]:
            info = entry["process_info"]
            if isinstance(info, dict):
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
    """Yield each process for every GPU, since rocm-smi does not say which GPUs it is on."""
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
