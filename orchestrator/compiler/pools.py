"""Hands out ports and GPUs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from orchestrator.adapters.wiring import PortBlock
from orchestrator.spec.diagnostics import InputError

_LAST_PORT = 65535
_PORT_STEP = 20  # leaves room for ports that another version of an engine derives

Place = tuple[str, tuple[int, ...]]  # a host, and GPUs on it


class PortPool:
    """Kept by address, not by host, because two host names may be one machine."""

    def __init__(self) -> None:
        self._taken: dict[str, set[int]] = defaultdict(set)

    def take(
        self, address: str, blocks: Iterable[PortBlock], former: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """A process gets its `former` ports again, if it could have been given those now."""
        taken, former = self._taken[address], former or {}
        ports: dict[str, int] = {}
        for block in blocks:
            last = _LAST_PORT - max(block.offsets.values())
            bases = range(block.first_choice, last + 1, _PORT_STEP)
            had = [
                former[name] - offset for name, offset in block.offsets.items() if name in former
            ]
            for base in itertools.chain((base for base in had[:1] if base in bases), bases):
                chosen = {name: base + offset for name, offset in block.offsets.items()}
                if taken.isdisjoint(chosen.values()):
                    break
            else:
                raise InputError.of(
                    "no-ports",
                    f"the ports from {block.first_choice} up run out on {address}",
                    "Lower them under ports in the cluster file.",
                )
            taken.update(chosen.values())
            ports |= chosen
        return ports


class GpuPool:
    """Hands out hosts in order. With packing, a worker goes to the first one that has room."""

    def __init__(self, hosts: Iterator[str], per_node: int, packing: bool) -> None:
        self._free, self._per_node, self._packing = hosts, per_node, packing
        self._hosts: list[str] = []
        self._used: dict[str, set[int]] = {}
        self._first_with_room: dict[int, int] = defaultdict(int)  # by size, so no search repeats

    def take(self, count: int, alone: bool) -> Place:
        for index in range(self._first_with_room[count], len(self._hosts)):
            if not self._packing or alone:
                break
            self._first_with_room[count], host = index, self._hosts[index]
            runs = (range(first, first + count) for first in range(self._per_node - count + 1))
            if gpus := next(filter(self._used[host].isdisjoint, runs), None):
                return self.reserve((host, tuple(gpus)), alone)
        return self.reserve((next(self._free), tuple(range(count))), alone)

    def reserve(self, place: Place, alone: bool) -> Place:
        host, gpus = place
        if host not in self._used:
            self._hosts.append(host)
        self._used.setdefault(host, set()).update(range(self._per_node) if alone else gpus)
        return place
