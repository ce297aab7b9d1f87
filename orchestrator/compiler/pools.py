"""Hands out free ports and free GPUs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from orchestrator.adapters.wiring import PortBlock
from orchestrator.spec.diagnostics import InputError

_LAST_PORT = 65535
_PORT_STEP = 20  # This leaves a gap for the ports that another version of an engine may derive.

Place = tuple[str, tuple[int, ...]]  # a host, and GPUs on it


class PortPool:
    """Tracks the ports in use on each address. Two host names may share one address."""

    def __init__(self) -> None:
        self._taken: dict[str, set[int]] = defaultdict(set)

    def take(
        self, address: str, blocks: Iterable[PortBlock], former: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """Reserve each block of ports on the address, and return all the ports by name.

        `former` are the ports that the process has in a running deployment. It gets them again if
        they are free and within the block's range.
        """
        ports: dict[str, int] = {}
        for block in blocks:
            ports |= self._take_block(address, block, former or {})
        return ports

    def _take_block(
        self, address: str, block: PortBlock, former: Mapping[str, int]
    ) -> dict[str, int]:
        offsets = block.offsets
        bases = range(block.first_choice, _LAST_PORT - max(offsets.values()) + 1, _PORT_STEP)
        former_bases = [former[name] - offset for name, offset in offsets.items() if name in former]
        preferred = [base for base in former_bases[:1] if base in bases]
        for base in itertools.chain(preferred, bases):
            ports = {name: base + offset for name, offset in offsets.items()}
            if self._taken[address].isdisjoint(ports.values()):
                self._taken[address].update(ports.values())
                return ports
        raise InputError.of(
            "no-ports",
            f"{address} has too few ports left between {block.first_choice} and {_LAST_PORT}",
            "Choose a lower first port under ports in the cluster file.",
        )


class GpuPool:
    """Hands out the GPUs of some hosts, in the hosts' order.

    Without `packing`, every request gets a fresh host. With it, a request goes to the first host
    that has enough adjacent free GPUs.
    """

    def __init__(self, hosts: Iterator[str], per_node: int, packing: bool) -> None:
        self._fresh_hosts = hosts
        self._per_node = per_node
        self._packing = packing
        self._hosts: list[str] = []  # those with some GPUs in use
        self._used: dict[str, set[int]] = {}
        # For each number of GPUs: the index in `_hosts` before which no host has that many free.
        self._search_start: dict[int, int] = defaultdict(int)

    def take(self, count: int, alone: bool) -> Place:
        """Reserve `count` adjacent GPUs on one host. With `alone`, nothing else may share it."""
        if self._packing and not alone:
            for index in range(self._search_start[count], len(self._hosts)):
                self._search_start[count] = index
                host = self._hosts[index]
                for first in range(self._per_node - count + 1):
                    gpus = tuple(range(first, first + count))
                    if self._used[host].isdisjoint(gpus):
                        return self.reserve((host, gpus), alone)
        return self.reserve((next(self._fresh_hosts), tuple(range(count))), alone)

    def reserve(self, place: Place, alone: bool) -> Place:
        """Mark these GPUs as used or, with `alone`, all the GPUs of their host. Return `place`."""
        host, gpus = place
        if host not in self._used:
            self._hosts.append(host)
        self._used.setdefault(host, set()).update(range(self._per_node) if alone else gpus)
        return place
