"""Which RDMA devices carry the KV cache, and in which traffic class."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

ROCE_DSCP = 26  # by convention


@dataclass(frozen=True)
class RdmaDevice:
    is_active: bool
    link_layer: str = ""
    rate: float = 0  # in Gb/s
    driver: str = ""

    @property
    def link(self) -> str:
        return f"{self.rate:g} Gb/s {self.link_layer}"


def fabric_of(devices: Mapping[str, RdmaDevice]) -> list[str]:
    """The like devices with the most bandwidth. Others serve storage or the front-end network."""
    families: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted(devices, key=lambda name: (len(name), name)):
        if devices[name].is_active:
            families[re.sub(r"\d+", "", name), devices[name].link].append(name)
    return max(
        families.values(),
        key=lambda names: (len(names) * devices[names[0]].rate, len(names)),
        default=[],
    )


def lossless_class(qos: str) -> dict[str, str]:
    """MoRI's variables from `nicctl show qos`, chosen as MoRI's own tools/env_check.sh does."""
    no_drop = re.search(r"PFC no-drop priorities\s*:(.*)", qos)
    dscps = {p: _dscp(qos, p) for p in re.findall(r"\d+", no_drop[1] if no_drop else "")}
    usable = {priority: dscp for priority, dscp in dscps.items() if dscp is not None}
    if not usable:
        return {}
    priority = max(usable, key=lambda p: (_bandwidth(qos, p), usable[p] == ROCE_DSCP))
    traffic_class = str(4 * usable[priority])  # the DSCP is its upper six bits
    levels = dict.fromkeys(["MORI_RDMA_SL", "MORI_IO_SL"], priority)
    return dict.fromkeys(["MORI_RDMA_TC", "MORI_IO_TC"], traffic_class) | levels


def _bandwidth(qos: str, priority: str) -> int:
    found = re.search(rf"^ +{priority} +(?:DWRR|SP|STRICT) +(\d+)", qos, re.MULTILINE)
    return int(found[1]) if found else 0


def _dscp(qos: str, priority: str) -> int | None:
    """Prefers the conventional value, then one that stands alone, then the start of a range."""
    line = re.search(rf"^\s*DSCP\s*:(.*)==>\s*priority\s*:\s*{priority}\s*$", qos, re.MULTILINE)
    listed = re.findall(r"(\d+)(?:-(\d+))?", line[1] if line else "")
    spans = [range(int(low), int(high or low) + 1) for low, high in listed]
    if any(ROCE_DSCP in span for span in spans):
        return ROCE_DSCP
    return min(spans, key=lambda span: len(span) > 1).start if spans else None
