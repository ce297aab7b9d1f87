"""Describes what the workers of one role did during a point, and why their requests waited.

A role is "prefill", "decode", "server" (which does both) or "router". There are two kinds of
evidence. Gauges, such as the number of running requests, show each rank at each moment, but
SGLang's are often too low or stale. Timers, which are the engines' latency histograms, are exact,
but give only means over the whole point.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from orchestrator.results.bottleneck.summary import SourceSummary, sum_measured
from orchestrator.results.schema.telemetry import RoleMetrics
from orchestrator.spec.plan import Group, Plan

FULL_CACHE = 0.9  # A KV cache counts as full from this usage.
# A new request may be longer than the running ones, so it needs this many times their mean size.
_NEW_REQUEST_SIZE = 1.5
_OFTEN_EVICTED = 0.05  # The share of the requests.
_OFTEN_QUEUED = 0.25  # The share of the time.
# A rank counts as being at its request limit if its mean is this share of the limit.
_AT_THE_LIMIT = 0.9
# A lower share is enough if the rank was seen to reach the limit, because a place in the batch is
# empty for a moment between two requests, and for long at the end of a point.
_NEAR_THE_LIMIT = 0.6
# If the limit is not known, the mean must be this share of the most that the rank ever ran.
_AT_THE_PEAK = 0.8
_MIN_QUEUE_LENGTH = 0.1  # A rank with fewer waiting requests on average has no queue.
_RESERVED_TOKENS = 512  # By default, SGLang's decode reserves this many for each request.
_MIN_TOKENS_PER_STEP = 200  # Nobody limits a step to fewer tokens than this.
_MIN_MEAN_REQUESTS = 0.5  # Ranks with fewer requests on average are too idle to be compared.
# Together, these gauges count every request that a rank holds.
_HELD_GAUGES = ("running", "waiting", "unadmitted", "awaiting_kv", "sending")

QueueCause = Literal["kv-full", "request-limit", "queue"]
BalanceMeasure = Literal["requests held", "requests served"]


class Traffic(NamedTuple):
    """The requests of a point, as the client saw them. A figure that was not measured is 0."""

    requests: int = 0
    rate: float = 0  # Completed requests a second.
    peak_streaming: int = 0  # The most answers that were streaming at once.
    tpot: float = 0  # In seconds.
    uncached_input: float = 0  # The mean prompt's tokens that no prefix cache could serve.
    output: float = 0  # The mean answer's tokens.


class Busiest(NamedTuple):
    """The DP rank or the worker that had the most requests in its role."""

    name: str
    requests: float
    mean_requests: float  # The mean over all the role's ranks or workers.
    measure: BalanceMeasure


@dataclass(frozen=True)
class RoleActivity:
    """The metrics of all workers of one role, added up. A figure is None if none reports it."""

    name: str
    sources: Sequence[SourceSummary]
    plan: Plan | None = None  # None for a deployment that orch did not start.
    traffic: Traffic = field(default_factory=Traffic)

    @cached_property
    def group(self) -> Group | None:
        """The plan's description of this role's workers, or None if there is no plan."""
        groups = self.plan.groups if self.plan else ()
        return next((group for group in groups if group.role == self.name), None)

    def gauge(self, *metrics: str) -> float | None:
        """Return the mean over time of the sum of these gauges, over all the role's ranks."""
        return sum_measured(
            source.trusted_mean(metric) for source in self.sources for metric in metrics
        )

    def rise(self, metric: str) -> float | None:
        """Return how much a counter grew during the point, summed over the role's ranks."""
        return sum_measured(source.rise(metric) for source in self.sources)

    def mean_seconds(self, timer: str) -> float | None:
        """Return a request's mean seconds in one phase, such as "queue", by the engine's metrics.

        `timer` names a pair of counters, TIMER_seconds and TIMER_count. Return None if it counted
        nothing.
        """
        count = self.rise(f"{timer}_count")
        if not count:
            return None
        return (self.rise(f"{timer}_seconds") or 0) / count

    def mean_requests_in(self, timer: str) -> float | None:
        """Return the mean number of requests in one phase that the engine times, such as "queue".

        By Little's law, that number is the mean time in the phase times the request rate.
        """
        seconds = self.mean_seconds(timer)
        if seconds is None or not self.traffic.rate:
            return None
        return seconds * self.traffic.rate

    @cached_property
    def ranks(self) -> int:
        """The number of schedulers (workers times DP ranks) that share the role's requests."""
        if self.group:
            dp_size, _ = self.group.sizes
            return self.group.workers * dp_size
        schedulers = sum(
            source.reports_any("running", "logged_throughput") for source in self.sources
        )
        return max(schedulers, 1)

    @cached_property
    def has_lagging_gauges(self) -> bool:
        """Whether the role runs SGLang, whose gauges may be stale or leave new requests out."""
        return any(source.reports_any("logged_throughput", "unadmitted") for source in self.sources)

    @property
    def running(self) -> float | None:
        """The mean number of requests that this role's workers were running.

        It comes from the engine's per-request timings if its gauge of running requests may be
        stale.
        """
        by_timers = self._running_by_timers()
        return self.gauge("running") if by_timers is None else by_timers

    def _running_by_timers(self) -> float | None:
        if not self.has_lagging_gauges:
            return None
        in_prefill = self.mean_requests_in("forward")
        if self.name == "prefill":
            return in_prefill
        held = self.mean_requests_in("request")
        before_first_token = self.mean_requests_in("first_token")
        if held is None or before_first_token is None:
            return None
        return max(held - before_first_token, 0) + (in_prefill or 0)

    @property
    def waiting(self) -> float | None:
        """The mean number of requests that were queued in this role's workers.

        It comes from the engine's per-request timings if its gauges of the queue would mislead.
        """
        by_timers = self.waiting_by_timers
        return self.gauge("waiting", "unadmitted") if by_timers is None else by_timers

    @property
    def waiting_by_timers(self) -> float | None:
        """The mean number of queued requests, as the mean time in the queue times the request rate.

        The value is None if the engine gave no such times, or if its gauges of the queue can be
        trusted.
        """
        queued = self.mean_requests_in("queue")
        if self.has_lagging_gauges:
            return sum_measured([queued, self.mean_requests_in("admission")])
        # The gauges of vLLM's decode count a request as awaiting its KV cache even after the
        # cache has arrived, for as long as the request waits for a place in the batch.
        fetching = self.mean_requests_in("transfer")
        if queued is None or fetching is None:
            return None
        return max(queued - fetching, 0)

    @property
    def accept_length(self) -> float | None:
        """The mean number of tokens that a step yields under speculative decoding."""
        if drafts := self.rise("drafts"):
            return 1 + (self.rise("accepted") or 0) / drafts
        seconds = sum(source.while_decoding["seconds"] for source in self.sources)
        integral = sum(source.while_decoding["accept_length"] for source in self.sources)
        return integral / seconds if seconds else None

    @cached_property
    def busiest(self) -> list[Busiest]:
        """The role's busiest DP rank and busiest worker, by requests held and by requests served.

        The list is empty if the role has a single rank, or is nearly idle.
        """
        counts: dict[BalanceMeasure, list[tuple[SourceSummary, float]]] = {
            "requests held": [(source, _requests_held(source)) for source in self.sources],
            "requests served": [(source, _requests_served(source)) for source in self.sources],
        }
        busiest = []
        for by_rank in (True, False):
            for measure, by_source in counts.items():
                totals = _add_up_requests(by_source, by_rank=by_rank)
                mean = totals.total() / len(totals) if len(totals) > 1 else 0
                if mean >= _MIN_MEAN_REQUESTS:
                    name, requests = totals.most_common(1)[0]
                    busiest.append(Busiest(name, requests, mean, measure))
        return busiest

    @property
    def metrics(self) -> RoleMetrics:
        """The figures of this role that are stored with the point."""
        usages = [source.trusted_mean("kv_usage") for source in self.sources]
        imbalances = [busiest.requests / busiest.mean_requests for busiest in self.busiest]
        figures = {
            "running": self.running,
            "waiting": self.waiting,
            "kv_usage": max((usage for usage in usages if usage is not None), default=None),
            "cache_hits": None if self.name == "decode" else self.rise("cache_hits"),
            "retractions": self.rise("retractions"),
            "accept_length": self.accept_length,
            "busiest_share": max(imbalances, default=None),
        }
        measured = {name: round(value, 3) for name, value in figures.items() if value is not None}
        return RoleMetrics(**measured)


def _requests_held(source: SourceSummary) -> float:
    by_scheduler = sum_measured(source.trusted_mean(gauge) for gauge in _HELD_GAUGES)
    return by_scheduler or source.trusted_mean("in_flight") or 0


def _requests_served(source: SourceSummary) -> float:
    return source.rise("queue_count") or source.rise("request_count") or 0


def _add_up_requests(
    counts: Iterable[tuple[SourceSummary, float]], *, by_rank: bool
) -> Counter[str]:
    """Add up counts of requests from the metrics, for each worker or, with `by_rank`, each DP rank.

    A process that reports its ranks may also report their sum, which is not counted again.
    """
    by_process: dict[str, dict[str, float]] = defaultdict(dict)
    for source, count in counts:
        by_process[source.names["process"]][source.names["rank"]] = count
    totals: Counter[str] = Counter()
    for process, rank_counts in by_process.items():
        process_count = rank_counts.pop("", 0)
        names_ranks = by_rank and len(rank_counts) > 1
        worker = process.partition(".")[0]
        if not any(rank_counts.values()):
            rank_counts = {"": process_count}
        for rank, count in rank_counts.items():
            totals.update({f"{process} rank {rank}" if names_ranks else worker: count})
    return totals


class Occupancy(NamedTuple):
    """The mean numbers of requests in each state on one rank."""

    running: float
    waiting: float
    awaiting_kv: float

    @property
    def holding_cache(self) -> float:
        """The number of requests for which the rank has allocated KV cache."""
        return self.running + self.awaiting_kv


@dataclass(frozen=True)
class RoleQueue:
    """The requests that waited in one role, and what that role was doing while they waited."""

    role: RoleActivity

    @cached_property
    def cause(self) -> QueueCause | None:
        """What kept the requests waiting: a full KV cache, or the limit on running requests.

        "queue" means one of those two, where the metrics do not show which. None means that no
        request waited, or that something else held them back.
        """
        if self.evicts_often:
            return "kv-full"
        if not self.occupancy:
            return None
        if self._is_cache_full(self.occupancy):
            return "kv-full"
        if self.is_at_request_limit:
            is_cache_known = self.kv_usage is not None or self._cache_needed() is not None
            return "request-limit" if self.request_limit or is_cache_known else "queue"
        if not self._waits_for_admission:
            return None
        if self._reaches_request_limit(self.occupancy.holding_cache):
            return "request-limit"
        return "kv-full" if self.role.group and self._may_have_reserved_all_cache else "queue"

    @property
    def evicts_often(self) -> bool:
        """Whether the role often had to evict running requests, to free KV cache."""
        return (self.role.rise("retractions") or 0) > _OFTEN_EVICTED * self.role.traffic.requests

    @property
    def request_limit(self) -> int | None:
        """The most requests that one rank may run, or None if the plan does not set that."""
        return self.role.group.requests_per_rank if self.role.group else None

    @cached_property
    def peak_running(self) -> float:
        """The most requests that one rank is known to have run at once."""
        role = self.role
        sampled = max((source.peak("running") for source in role.sources), default=0)
        if role.name == "prefill" or not role.has_lagging_gauges:
            return sampled
        return max(sampled, math.ceil(role.traffic.peak_streaming / role.ranks))

    @cached_property
    def occupancy(self) -> Occupancy | None:
        """The requests on one rank while there was a queue, or None if there never was one.

        Gauges and timers can each give too low a figure, so the higher of the two is taken.
        """
        by_gauges, by_timers = self._occupancy_by_gauges, self._occupancy_by_timers
        if by_gauges and by_timers:
            return Occupancy(*map(max, by_gauges, by_timers))
        return by_gauges or by_timers

    @property
    def running_while_queued(self) -> int:
        """The number of requests that one rank ran while other requests waited."""
        if self.is_at_request_limit:
            return round(self.request_limit or self.peak_running)
        return round(self.occupancy.running) if self.occupancy else 0

    @property
    def kv_usage(self) -> float | None:
        """The share of the KV cache that was in use while requests waited, if that is known."""
        integrals = self._while_queued
        if "kv_usage" in integrals:
            return integrals["kv_usage"] / integrals["seconds"]
        return self.role.metrics.kv_usage if self._occupancy_by_timers else None

    @cached_property
    def is_at_request_limit(self) -> bool:
        """Whether the limit on running requests accounts for most of the queue."""
        limit: float
        if self.request_limit:
            limit = self.request_limit
            min_share = _NEAR_THE_LIMIT if self.peak_running >= limit else _AT_THE_LIMIT
        elif self._may_use_up_step_tokens or self._may_have_reserved_all_cache:
            return False  # Either of these would also keep the number of running requests level.
        elif self.peak_running and self._is_often_queued:
            limit = self.peak_running
            min_share = _AT_THE_PEAK
        else:
            return False
        # If the batch had free places for most of the queue, then something else holds it back.
        return any(
            seen.running >= min_share * limit and limit - seen.running <= seen.waiting / 2
            for seen in (self._occupancy_by_gauges, self._occupancy_by_timers)
            if seen
        )

    def _reaches_request_limit(self, requests: float) -> bool:
        return bool(self.request_limit and requests >= _AT_THE_LIMIT * self.request_limit)

    @cached_property
    def _while_queued(self) -> Counter[str]:
        integrals: Counter[str] = Counter()
        for source in self.role.sources:
            integrals.update(source.while_queued)
        return integrals

    @cached_property
    def _occupancy_by_gauges(self) -> Occupancy | None:
        integrals = self._while_queued
        seconds = integrals["seconds"]
        if not seconds:
            return None
        return Occupancy(
            running=integrals["running"] / seconds,
            waiting=(integrals["waiting"] + integrals["unadmitted"]) / seconds,
            awaiting_kv=integrals["awaiting_kv"] / seconds,
        )

    @cached_property
    def _occupancy_by_timers(self) -> Occupancy | None:
        role = self.role
        running, waiting = role.running, role.waiting_by_timers
        if running is None or waiting is None or waiting < _MIN_QUEUE_LENGTH * role.ranks:
            return None
        awaiting_kv = role.mean_requests_in("kv_wait") or 0
        return Occupancy(running / role.ranks, waiting / role.ranks, awaiting_kv / role.ranks)

    def _is_cache_full(self, occupancy: Occupancy) -> bool:
        usage = self.kv_usage or 0
        with_one_more = usage + _NEW_REQUEST_SIZE * usage / max(occupancy.holding_cache, 1)
        if usage >= FULL_CACHE or with_one_more >= 1:
            return True
        # Requests seldom reach their full lengths together, so a request limit that was reached
        # is better evidence than the cache that they would need at those lengths.
        if self._reaches_request_limit(occupancy.running):
            return False
        return (self._cache_needed() or 0) >= 1

    def _cache_needed(self, reserved_tokens: int = 0) -> float | None:
        """Return the share of a rank's KV cache that its requests, and one more, need to finish.

        SGLang admits a request only if the cache can also hold the answers that are still to
        come, however little of it is in use. Return None if the share cannot be estimated.
        """
        role = self.role
        capacity = max((source.peak("kv_tokens") for source in role.sources), default=0)
        request_tokens = role.traffic.uncached_input + role.traffic.output
        if not (capacity and request_tokens and self.occupancy) or role.name == "prefill":
            return None
        requests = self.occupancy.holding_cache + _NEW_REQUEST_SIZE
        return requests * (request_tokens + reserved_tokens) / capacity

    @property
    def _may_have_reserved_all_cache(self) -> bool:
        """Whether SGLang's decode may have reserved its whole KV cache for admitted requests.

        Its gauge of the cache's usage does not count what is only reserved.
        """
        needed = self._cache_needed(_RESERVED_TOKENS)
        return self._waits_for_admission and (needed is None or needed >= FULL_CACHE)

    @property
    def _waits_for_admission(self) -> bool:
        """Whether requests waited for SGLang's decode to allocate their KV cache."""
        by_timers = self.role.mean_requests_in("admission") or 0
        has_queue = by_timers >= _MIN_QUEUE_LENGTH * self.role.ranks
        return has_queue or bool(self.role.gauge("unadmitted"))

    @property
    def _is_often_queued(self) -> bool:
        return bool(self._occupancy_by_timers) or any(
            source.while_queued["seconds"] > _OFTEN_QUEUED * source.covered_seconds("running")
            for source in self.role.sources
        )

    @property
    def _may_use_up_step_tokens(self) -> bool:
        """Whether prompts may have used up the tokens that an aggregated server allows each step.

        Requests would then wait although the batch and the cache had space. That does not happen
        in SGLang, which first computes all the prompts that it can admit.
        """
        role, traffic = self.role, self.role.traffic
        if role.name != "server" or role.has_lagging_gauges:
            return False
        in_prefill = role.mean_requests_in("forward")
        is_always_prefilling = in_prefill is None or in_prefill >= _AT_THE_LIMIT * role.ranks
        tokens_per_step = traffic.rate * traffic.uncached_input * traffic.tpot / role.ranks
        return is_always_prefilling and tokens_per_step >= _MIN_TOKENS_PER_STEP
