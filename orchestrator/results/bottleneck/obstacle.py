"""Works out what keeps a role's requests waiting: its KV cache, or its limit on running requests.

Two kinds of evidence are used. The gauges show each rank at the moments when it had a queue, but
SGLang's are often too low or stale. The timers are exact, but give only means over the whole point.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from orchestrator.results.bottleneck.role import Role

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
        return Occupancy(*(total / sums["seconds"] for total in totals))

    @cached_property
    def _timed(self) -> Occupancy | None:
        role = self.role
        running, waiting = role.running, role.timed_waiting
        if running is None or waiting is None or waiting < LEAST_QUEUE * role.ranks:
            return None
        totals = (running, waiting, role.mean_in("kv_wait") or 0)
        return Occupancy(*(total / role.ranks for total in totals))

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
