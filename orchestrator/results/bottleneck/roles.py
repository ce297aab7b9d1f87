"""What the workers of one role did during a point."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from orchestrator.results.bottleneck.summary import SourceSummary, sum_measured
from orchestrator.results.schema.telemetry import RoleMetrics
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
    units: Sequence[SourceSummary]
    plan: Plan | None = None  # for a deployment of orch's own
    traffic: Traffic = field(default_factory=Traffic)

    @cached_property
    def group(self) -> Group | None:
        groups = self.plan.groups if self.plan else ()
        return next((group for group in groups if group.role == self.name), None)

    def mean(self, *columns: str) -> float | None:
        return sum_measured(unit.gauge(column) for unit in self.units for column in columns)

    def rise(self, column: str) -> float | None:
        return sum_measured(unit.rise(column) for unit in self.units)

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
            return sum_measured([queued, self.mean_in("admission")])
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
        held = [
            (u.names, sum_measured(map(u.gauge, _HELD)) or u.gauge("in_flight")) for u in self.units
        ]
        served = [(u.names, u.rise("queue_count") or u.rise("request_count")) for u in self.units]
        found = []
        for is_by_rank in (True, False):
            found += _busiest(held, "requests held", is_by_rank=is_by_rank)
            found += _busiest(served, "requests served", is_by_rank=is_by_rank)
        return found

    @property
    def load(self) -> RoleMetrics:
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
        return RoleMetrics(**{k: round(v, 3) for k, v in figures.items() if v is not None})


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


FULL_CACHE = 0.9
ROOM_TO_ADMIT = 1.5  # times what a running request holds, since a new one may be longer
OFTEN_EVICTED = 0.05  # of the requests
OFTEN_QUEUED = 0.25  # of the time
# These are shares of the limit. A rank that has been seen at its limit needs only the lower one,
# because a slot is empty for a moment between two requests, and for long at the end of a point.
AT_THE_LIMIT, NEAR_THE_LIMIT = 0.9, 0.6
AT_THE_PEAK = 0.8  # This takes their place if the limit is not known.
LEAST_QUEUE = 0.1  # requests on a rank, on average
RESERVED_TOKENS = 512  # SGLang's decode sets so many aside for each request, by default.
LEAST_STEP_BUDGET = 200  # Nobody limits a step to fewer tokens than this.

Obstacle = Literal["kv-full", "request-limit", "queue"]


class Occupancy(NamedTuple):
    """The mean numbers of requests on one rank."""

    running: float
    waiting: float
    awaiting_kv: float


@dataclass(frozen=True)
class Queue:
    """The requests that wait in one role, and what that role was doing meanwhile."""

    role: Role

    @cached_property
    def obstacle(self) -> Obstacle | None:
        """What kept the requests waiting, or None if it was not the role's cache or limit."""
        if self.evicts_often:
            return "kv-full"
        if not self.occupancy:
            return None
        if self._is_cache_full:
            return "kv-full"
        if self.is_at_its_limit:
            knows_the_cache = self.kv_usage is not None or self._cache_needed() is not None
            return "request-limit" if self.limit or knows_the_cache else "queue"
        if self._waits_for_admission:
            held = self.occupancy.running + self.occupancy.awaiting_kv
            if self.limit and held >= AT_THE_LIMIT * self.limit:
                return "request-limit"
            return "kv-full" if self.role.group and self._may_be_all_reserved else "queue"
        return None

    @property
    def evicts_often(self) -> bool:
        return (self.role.rise("retractions") or 0) > OFTEN_EVICTED * self.role.traffic.requests

    @property
    def limit(self) -> int | None:
        """The most requests that one rank may run, if the plan sets that."""
        return self.role.group.requests_per_rank if self.role.group else None

    @cached_property
    def peak(self) -> float:
        """The most requests that one rank is known to have run at once."""
        role = self.role
        sampled = max((unit.peak("running") for unit in role.units), default=0)
        if role.name == "prefill" or not role.has_lagging_gauges:
            return sampled
        return max(sampled, math.ceil(role.traffic.peak_streaming / role.ranks))

    @cached_property
    def occupancy(self) -> Occupancy | None:
        """The best estimate for the times when requests waited. It is None if none did."""
        if not (self._sampled and self._timed):
            return self._sampled or self._timed
        return Occupancy(*map(max, self._sampled, self._timed))

    @property
    def running_while_full(self) -> int:
        """The requests that one rank ran while others waited."""
        if self.is_at_its_limit:
            return round(self.limit or self.peak)
        return round(self.occupancy.running) if self.occupancy else 0

    @property
    def kv_usage(self) -> float | None:
        """The share of the cache that was in use while requests waited."""
        sums = self._while_queued
        if "kv_usage" in sums:
            return sums["kv_usage"] / sums["seconds"]
        return self.role.load.kv_usage if self._timed else None

    @cached_property
    def is_at_its_limit(self) -> bool:
        """Whether the limit on running requests accounts for most of the queue."""
        if self.limit:
            limit: float = self.limit
            least_share = NEAR_THE_LIMIT if self.peak >= limit else AT_THE_LIMIT
        elif self._may_fill_each_step or self._may_be_all_reserved:
            return False  # Either of these would also keep the running requests level.
        elif self.peak and self._is_often_queued:
            limit, least_share = self.peak, AT_THE_PEAK
        else:
            return False
        # If the free slots could take most of the queue, then something else holds it back.
        return any(
            seen.running >= least_share * limit and limit - seen.running <= seen.waiting / 2
            for seen in (self._sampled, self._timed)
            if seen
        )

    @cached_property
    def _while_queued(self) -> Counter[str]:
        sums: Counter[str] = Counter()
        for unit in self.role.units:
            sums.update(unit.while_queued)
        return sums

    @cached_property
    def _sampled(self) -> Occupancy | None:
        sums = self._while_queued
        if not sums["seconds"]:
            return None
        totals = (sums["running"], sums["waiting"] + sums["unadmitted"], sums["awaiting_kv"])
        return Occupancy(*(sum_measured / sums["seconds"] for sum_measured in totals))

    @cached_property
    def _timed(self) -> Occupancy | None:
        role = self.role
        running, waiting = role.running, role.timed_waiting
        if running is None or waiting is None or waiting < LEAST_QUEUE * role.ranks:
            return None
        totals = (running, waiting, role.mean_in("kv_wait") or 0)
        return Occupancy(*(sum_measured / role.ranks for sum_measured in totals))

    @property
    def _is_cache_full(self) -> bool:
        assert self.occupancy
        held, usage = self.occupancy.running + self.occupancy.awaiting_kv, self.kv_usage or 0
        with_another = usage + ROOM_TO_ADMIT * usage / max(held, 1)
        if usage >= FULL_CACHE or with_another >= 1:
            return True
        # Requests seldom reach their full lengths together, so a limit that is reached is surer.
        fills_its_slots = bool(self.limit and self.occupancy.running >= AT_THE_LIMIT * self.limit)
        return not fills_its_slots and (self._cache_needed() or 0) >= 1

    def _cache_needed(self, reserved: int = 0) -> float | None:
        """The share of a rank's cache that its requests and one more need, answers included.

        SGLang admits a request only if there is room for the answers, however little is in use.
        """
        capacity = max((unit.peak("kv_tokens") for unit in self.role.units), default=0)
        tokens = self.role.traffic.uncached_input + self.role.traffic.output
        if not (capacity and tokens and self.occupancy) or self.role.name == "prefill":
            return None
        held = self.occupancy.running + self.occupancy.awaiting_kv
        return (held + ROOM_TO_ADMIT) * (tokens + reserved) / capacity

    @property
    def _may_be_all_reserved(self) -> bool:
        """Whether SGLang's decode may have set its whole cache aside, which its usage omits."""
        needed = self._cache_needed(RESERVED_TOKENS)
        return self._waits_for_admission and (needed is None or needed >= FULL_CACHE)

    @property
    def _waits_for_admission(self) -> bool:
        timed = (self.role.mean_in("admission") or 0) >= LEAST_QUEUE * self.role.ranks
        return timed or bool(self.role.mean("unadmitted"))

    @property
    def _is_often_queued(self) -> bool:
        return bool(self._timed) or any(
            unit.while_queued["seconds"] > OFTEN_QUEUED * unit.seconds_covered("running")
            for unit in self.role.units
        )

    @property
    def _may_fill_each_step(self) -> bool:
        """Whether prompts may use up the tokens that each step is allowed.

        That does not happen in SGLang, which computes all the prompts that it can admit first.
        """
        role = self.role
        if role.name != "server" or role.has_lagging_gauges:
            return False
        traffic, in_prefill = role.traffic, role.mean_in("forward")
        tokens_a_step = traffic.rate * traffic.uncached_input * traffic.tpot / role.ranks
        is_always_prefilling = in_prefill is None or in_prefill >= AT_THE_LIMIT * role.ranks
        return is_always_prefilling and tokens_a_step >= LEAST_STEP_BUDGET
