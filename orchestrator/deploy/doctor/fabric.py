"""Chooses the RDMA devices that carry the KV cache, and the traffic class that they use."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

ROCE_DSCP = 26  # the DSCP value that RoCE traffic has by convention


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
    """Return the names of the largest set of like RDMA devices, measured by total bandwidth.

    Like devices are active, and share a kind of name, a link layer and a rate. A node's other
    devices usually serve storage or the front-end network.
    """
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted(devices, key=lambda name: (len(name), name)):
        if devices[name].is_active:
            alike[re.sub(r"\d+", "", name), devices[name].link].append(name)
    return max(
        alike.values(),
        key=lambda names: (len(names) * devices[names[0]].rate, len(names)),
        default=[],
    )


def lossless_class(qos: str) -> dict[str, str]:
    """Return MoRI's traffic class and service level variables, from `nicctl show qos` output.

    The choice is the one that MoRI's own tools/env_check.sh makes. The result is empty if no
    priority is lossless.
    """
    no_drop = re.search(r"PFC no-drop priorities\s*:(.*)", qos)
    priorities = re.findall(r"\d+", no_drop[1]) if no_drop else []
    dscps = {priority: _dscp(qos, priority) for priority in priorities}
    usable = {priority: dscp for priority, dscp in dscps.items() if dscp is not None}
    if not usable:
        return {}
    priority = max(
        usable, key=lambda number: (_bandwidth(qos, number), usable[number] == ROCE_DSCP)
    )
    traffic_class = str(4 * usable[priority])  # The DSCP is the class's upper six bits.
    levels = dict.fromkeys(["MORI_RDMA_SL", "MORI_IO_SL"], priority)
    return dict.fromkeys(["MORI_RDMA_TC", "MORI_IO_TC"], traffic_class) | levels


def _bandwidth(qos: str, priority: str) -> int:
    match = re.search(rf"^ +{priority} +(?:DWRR|SP|STRICT) +(\d+)", qos, re.MULTILINE)
    return int(match[1]) if match else 0


def _dscp(qos: str, priority: str) -> int | None:
    """Return a DSCP value that maps to this priority, or None if none does.

    The conventional value is preferred, then one that is listed alone, then the start of a range.
    """
    line = re.search(rf"^\s*DSCP\s*:(.*)==>\s*priority\s*:\s*{priority}\s*$", qos, re.MULTILINE)
    listed = re.findall(r"(\d+)(?:-(\d+))?", line[1] if line else "")
    spans = [range(int(low), int(high or low) + 1) for low, high in listed]
    if any(ROCE_DSCP in span for span in spans):
        return ROCE_DSCP
    return min(spans, key=lambda span: len(span) > 1).start if spans else None
