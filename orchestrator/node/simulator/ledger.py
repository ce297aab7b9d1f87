"""What a simulated engine counts, and the GPU and the NIC that it invents from that."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

ACCEPTED_SHARE = 0.5  # of the draft tokens
_WAITS = ("admission", "prefill_queue", "transfer", "decode_queue")
_IDLE_WATTS, _BUSY_WATTS, _FULL_BATCH = 200, 1000, 32
_BYTES_A_TOKEN, _BYTES_A_PACKET = 35_136, 4096


class Ledger:
    """Every figure is kept by its name and its DP rank."""

    def __init__(self, ranks: int, faults: frozenset[str]) -> None:
        self.ranks, self.figures = ranks, defaultdict[tuple[str, int], float](float)
        self._faults = faults
        self._turns = itertools.cycle(range(1 if "one-rank" in faults else ranks))

    def next_rank(self) -> int:
        return next(self._turns)

    def add(self, name: str, rank: int, amount: float) -> None:
        self.figures[name, rank] += amount

    def total(self, name: str) -> float:
        return sum(self.figures[name, rank] for rank in range(self.ranks))

    @contextlib.contextmanager
    def stage(self, name: str, rank: int) -> Iterator[None]:
        """The figure `name` counts the requests in the stage. NAME_sum and NAME_count time it."""
        began = time.monotonic()
        self.add(name, rank, 1)
        try:
            yield
        finally:
            self.add(name, rank, -1)
            self.add(f"{name}_sum", rank, time.monotonic() - began)
            self.add(f"{name}_count", rank, 1)

    def _figure(self, name: str, rank: int) -> float:
        """An engine's "queue" is all the waits that it does not tell apart."""
        stem, _, part = name.partition("_")
        waits = (f"{wait}_{part}".rstrip("_") for wait in _WAITS)
        if stem == "queue":
            return (max if part == "count" else sum)(self.figures[wait, rank] for wait in waits)
        return self.figures[name, rank]

    def page(self, metrics: Mapping[str, str], timers: Mapping[str, str], label: str) -> str:
        """Each maps an engine's metric, perhaps with a label after a space, to a figure."""
        named = dict(metrics)
        for (metric, figure), part in itertools.product(timers.items(), ("_sum", "_count")):
            name, space, labels = metric.partition(" ")
            named[f"{name}{part}{space}{labels}"] = figure + part
        lines = []
        for (metric, figure), rank in itertools.product(named.items(), range(self.ranks)):
            name, *labels_of = metric.split()
            selector = ",".join([f'{label}="{rank}"', *labels_of])
            lines.append(f"{name}{{{selector}}} {round(self._figure(figure, rank), 6)}\n")
        return "".join(lines)

    def sensors(self) -> dict[str, dict[str, float]]:
        work = self.total("forward") * _FULL_BATCH + self.total("running")
        busy, is_hot = min(work / self.ranks / _FULL_BATCH, 1), "throttled" in self._faults
        gpu = {
            "power_w": _IDLE_WATTS + (_BUSY_WATTS - _IDLE_WATTS) * busy,
            "clock_mhz": 1400 if is_hot else 2400,
            "temperature_c": 95 if is_hot else 40 + 30 * busy,
            "busy": busy,
            "memory_gib": 200,
            "throttled": int(is_hot),
        }
        sent = self.total("prompt_tokens") * _BYTES_A_TOKEN
        resent = sent // _BYTES_A_PACKET // 100 if "slow-transfer" in self._faults else 0
        return {"gpu": gpu, "nic": {"sent_bytes": sent, "retransmissions": resent}}
