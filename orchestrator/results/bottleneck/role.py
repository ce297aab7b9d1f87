"""What the workers of one role did during a point."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from orchestrator.results.bottleneck.summary import Unit, total
from orchestrator.results.telemetry import RoleLoad
from orchestrator.spec.plan import Group, Plan

_HELD = ("running", "waiting", "unadmitted", "awaiting_kv", "sending")
_LEAST_MEAN_LOAD = 0.5


class Traffic(NamedTuple):
    """What the client saw of a point. A figure that it did not measure is 0."""

    requests: int = 0
    rate: float = 0  # requests a second
    peak_streaming: int = 0
    tpot: float = 0  # seconds
    # These are the tokens of the mean request.
    uncached_input: float = 0
    output: float = 0


class Busiest(NamedTuple):
    name: str
    load: float
    mean: float  # over all the role's ranks or workers
    what: Literal["requests held", "requests served"]


@dataclass(frozen=True)
class Role:
    """Each figure is None if no worker reports it."""

    name: str
    units: Sequence[Unit]
    plan: Plan | None = None  # for a deployment of orch's own
    traffic: Traffic = field(default_factory=Traffic)

    @cached_property
    def group(self) -> Group | None:
        groups = self.plan.groups if self.plan else ()
        return next((group for group in groups if group.role == self.name), None)

    def mean(self, *columns: str) -> float | None:
        return total(unit.gauge(column) for unit in self.units for column in columns)

    def rise(self, column: str) -> float | None:
        return total(unit.rise(column) for unit in self.units)

    def seconds(self, timer: str) -> float | None:
        """The mean for the requests that passed that timer."""
        count = self.rise(f"{timer}_count")
        return (self.rise(f"{timer}_seconds") or 0) / count if count else None

    def mean_in(self, timer: str) -> float | None:
        """The mean number of requests in a timer's stage. Little's law gives it from their time."""
        seconds = self.seconds(timer)
        return seconds * self.traffic.rate if seconds is not None and self.traffic.rate else None

    @cached_property
    def ranks(self) -> int:
        """The number of schedulers that share the role's requests."""
        if self.group:
            return self.group.workers * self.group.sizes[0]
        schedulers = (u for u in self.units if u.columns.keys() & {"running", "logged_throughput"})
        return max(len(list(schedulers)), 1)

    @cached_property
    def has_lagging_gauges(self) -> bool:
        """Whether it runs SGLang, whose gauges may be stale or leave new requests out."""
        return any(unit.columns.keys() & {"logged_throughput", "unadmitted"} for unit in self.units)

    @property
    def timed_running(self) -> float | None:
        """The mean number of running requests by the timers, where the gauges are not trusted."""
        if not self.has_lagging_gauges:
            return None
        if self.name == "prefill":
            return self.mean_in("forward")
        held, before_first_token = self.mean_in("request"), self.mean_in("first_token")
        if held is None or before_first_token is None:
            return None
        return max(held - before_first_token, 0) + (self.mean_in("forward") or 0)

    @property
    def timed_waiting(self) -> float | None:
        """The mean number of waiting requests by the timers, where the gauges are not trusted."""
        queued, fetching = self.mean_in("queue"), self.mean_in("transfer")
        if self.has_lagging_gauges:
            return total([queued, self.mean_in("admission")])
        # vLLM's decode still counts a request as awaiting its KV while that waits for a slot.
        return None if queued is None or fetching is None else max(queued - fetching, 0)

    @property
    def running(self) -> float | None:
        return self.mean("running") if self.timed_running is None else self.timed_running

    @property
    def waiting(self) -> float | None:
        timed = self.timed_waiting
        return self.mean("waiting", "unadmitted") if timed is None else timed

    @property
    def accept_length(self) -> float | None:
        if drafts := self.rise("drafts"):
            return 1 + (self.rise("accepted") or 0) / drafts
        seconds = sum(unit.while_decoding["seconds"] for unit in self.units)
        integral = sum(unit.while_decoding["accept_length"] for unit in self.units)
        return integral / seconds if seconds else None

    @cached_property
    def busiest(self) -> list[Busiest]:
        """Gives the busiest DP rank, and the busiest worker, by each measure that there is."""
        held = [(u.names, total(map(u.gauge, _HELD)) or u.gauge("in_flight")) for u in self.units]
        served = [(u.names, u.rise("queue_count") or u.rise("request_count")) for u in self.units]
        found = []
        for is_by_rank in (True, False):
            found += _busiest(held, "requests held", is_by_rank=is_by_rank)
            found += _busiest(served, "requests served", is_by_rank=is_by_rank)
        return found

    @property
    def load(self) -> RoleLoad:
        usages = [usage for unit in self.units if (usage := unit.gauge("kv_usage")) is not None]
        figures = {
            "running": self.running,
            "waiting": self.waiting,
            "kv_usage": max(usages, default=None),
            "cache_hits": None if self.name == "decode" else self.rise("cache_hits"),
            "retractions": self.rise("retractions"),
            "accept_length": self.accept_length,
            "busiest_share": max((each.load / each.mean for each in self.busiest), default=None),
        }
        return RoleLoad(**{k: round(v, 3) for k, v in figures.items() if v is not None})


def _busiest(
    loads: Iterable[tuple[dict[str, str], float | None]],
    what: Literal["requests held", "requests served"],
    *,
    is_by_rank: bool,
) -> list[Busiest]:
    """A process that reports its ranks may also report their sum, which is left out."""
    by_process: dict[str, dict[str, float]] = defaultdict(dict)
    for names, load in loads:
        by_process[names["process"]][names["rank"]] = load or 0
    sums: Counter[str] = Counter()
    for process, ranks in by_process.items():
        own = {rank: load for rank, load in ranks.items() if rank}
        for rank, load in (own if any(own.values()) else {"": ranks.get("", 0)}).items():
            is_named = is_by_rank and len(own) > 1
            sums.update({f"{process} rank {rank}" if is_named else process.partition(".")[0]: load})
    mean = sums.total() / len(sums) if len(sums) > 1 else 0
    return [Busiest(*sums.most_common(1)[0], mean, what)] if mean >= _LEAST_MEAN_LOAD else []
