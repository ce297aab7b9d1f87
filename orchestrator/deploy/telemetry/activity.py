"""Sums up what each worker and router is doing now, for `orch top`."""

import itertools
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.adapters.metrics import repeats_stale_gauges
from orchestrator.deploy.telemetry.sampler import Sampler
from orchestrator.deploy.telemetry.sources import Source
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results.store.series import NAMES, Row, Table
from orchestrator.spec.plan import Plan, Process

EVERY_SECONDS = 2
STALE_SECONDS = 5  # A rank or a GPU whose last sample is older than this is left out.
THROTTLED_SHARE = 0.1  # A GPU counts as throttled if it is so for this share of the time.
_RATE_SAMPLES = 4  # A rate is taken over so many samples.
_KEPT_SAMPLES = 10  # A gauge of a busy SGLang that has not moved in so many samples is stale.

Series = Sequence[Row]  # the recent samples of one rank or one GPU, oldest first


@dataclass(frozen=True)
class Activity:
    """The current traffic and GPU use of one worker or router.

    Rates are per second, shares run from 0 to 1, and a value that was not measured is None.
    """

    name: str
    role: str
    host: str
    request_rate: float | None
    prompt_token_rate: float | None
    output_token_rate: float | None
    running: float | None  # how many requests are being processed
    waiting: float | None  # how many requests are queued
    kv_usage: float | None  # the share of the KV cache that is in use, on the fullest rank
    gpu_busy: float | None
    power_w: float | None  # the sum over all its GPUs
    throttled_gpus: int | None
    problem: str  # why it has no metrics, or "" if it has


def watch_activity(plan: Plan, sources: Sequence[Source]) -> Iterator[list[Activity]]:
    """Sample the sources, and yield each worker's and router's activity every two seconds."""
    recent: dict[tuple[str, ...], deque[Row]] = defaultdict(lambda: deque(maxlen=_KEPT_SAMPLES))

    def keep(table: Table, rows: list[Row]) -> None:
        for row in rows:
            recent[tuple(row[name] for name in NAMES[table])].append(row)

    frequent = [source for source in sources if (source.every or 0) <= EVERY_SECONDS]
    sampler = Sampler(frequent, keep, every=EVERY_SECONDS / 2)
    units = [worker.ranks for worker in plan.workers] + [(router,) for router in plan.routers]
    with TaskGroup() as tasks:
        sampler.start(tasks)
        while True:
            time.sleep(EVERY_SECONDS)
            problems = {source.name: why for source, why in sampler.problems.items()}
            # The sampler's threads go on appending, so everything is copied first.
            snapshot = [list(rows.copy()) for rows in recent.copy().values()]
            by_process = _fresh_series_by_process(snapshot, failing=problems)
            activities = []
            for unit in units:
                series = [rows for process in unit for rows in by_process[process.name]]
                activities.append(activity_of(unit[0], series, problems.get(unit[0].name, "")))
            yield activities


def _fresh_series_by_process(
    all_series: Iterable[Series], failing: Container[str]
) -> dict[str | None, list[Series]]:
    """Group the sample histories of ranks and GPUs by process name, leaving out outdated ones.

    The server metrics of the `failing` processes are left out too, but not their GPUs' readings.
    """
    by_process = defaultdict(list)
    for rows in filter(None, all_series):
        last = rows[-1]
        has_failed = "rank" in last and last["process"] in failing
        if time.time() - last["time"] < STALE_SECONDS and not has_failed:
            by_process[last.get("process")].append(rows)
    return by_process


def activity_of(leader: Process, series: Sequence[Series], problem: str) -> Activity:
    """Sum up one worker or router from the recent samples of each of its ranks and GPUs."""
    # SGLang's gauge of running requests leaves out those that it has just admitted. Its timers are
    # used instead: each gains one second per second for each request that is in its stage.
    in_prefill = _rate(series, "forward_seconds")
    generating = _rate(series, "next_token_seconds")
    is_idle = not (in_prefill or generating)
    current = [rows[-1] for rows in series if not _is_stale(rows, is_idle=is_idle)]

    def latest(combine: Callable[[list[float]], float], *columns: str) -> float | None:
        values = [row[column] for row in current for column in columns if column in row]
        return combine(values) if values else None

    if leader.role == "prefill" and any("logged_throughput" in rows[-1] for rows in series):
        running = in_prefill
    elif generating is not None:
        running = generating + (in_prefill or 0)
    else:
        running = latest(sum, "running")
    throttled = latest(
        lambda shares: sum(share >= THROTTLED_SHARE for share in shares), "throttled"
    )
    return Activity(
        name=leader.name,
        role=leader.role,
        host=leader.host,
        request_rate=_rate(series, "request_count"),
        prompt_token_rate=_rate(series, "prompt_tokens"),
        output_token_rate=_rate(series, "output_tokens"),
        running=latest(sum, "in_flight") if running is None else running,
        waiting=latest(sum, "waiting", "unadmitted"),
        kv_usage=latest(max, "kv_usage"),
        gpu_busy=latest(statistics.fmean, "busy"),
        power_w=latest(sum, "power_w"),
        throttled_gpus=None if throttled is None else int(throttled),
        problem=problem,
    )


def _is_stale(rows: Series, *, is_idle: bool) -> bool:
    """Return whether a rank's gauges were last updated before these samples, and may be wrong.

    Unchanged gauges are still right if they show no requests and the worker really `is_idle`.
    """
    last = rows[-1]
    pairs = itertools.pairwise([*rows, last])
    is_unchanged = all(repeats_stale_gauges(earlier, later) for earlier, later in pairs)
    shows_idle = not any(last.get(name) for name in ("running", "waiting", "unadmitted"))
    return is_unchanged and not (is_idle and shows_idle)


def _rate(series: Sequence[Series], column: str) -> float | None:
    """Return how much a counter rises per second, summed over the ranks, or None if none has it."""
    rates = []
    for rows in series:
        window = rows[-_RATE_SAMPLES:]
        first, last = window[0], window[-1]
        if column in first and column in last and last["time"] > first["time"]:
            rates.append(max(last[column] - first[column], 0) / (last["time"] - first["time"]))
    return sum(rates) if rates else None
