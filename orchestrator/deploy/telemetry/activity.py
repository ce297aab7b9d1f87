"""What each worker and front end is doing now."""

import itertools
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.adapters.metrics import repeats_stale_gauges
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.telemetry.sampler import Sampler
from orchestrator.deploy.telemetry.sources import sources_of
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results.store.series import NAMES, Row, Table
from orchestrator.spec.plan import Process

EVERY_SECONDS = 2
STALE_SECONDS = 5
_RATE_SAMPLES = 4  # A rate is taken over so many samples of its source.
_KEPT = 10  # A gauge that did not move in so many samples of a busy SGLang is stale.


@dataclass(frozen=True)
class Activity:
    """What was not measured is None. Rates are for a second, and shares run from 0 to 1."""

    name: str
    role: str
    host: str
    request_rate: float | None
    prompt_token_rate: float | None
    output_token_rate: float | None
    running: float | None
    waiting: float | None
    kv_usage: float | None  # of its fullest rank
    gpu_busy: float | None
    power_w: float | None  # of all its GPUs
    throttled_gpus: int | None
    problem: str  # why it has no metrics


def watch_activity(live: LiveDeployment) -> Iterator[list[Activity]]:
    recent: dict[tuple[str, ...], deque[Row]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def keep(table: Table, rows: list[Row]) -> None:
        for row in rows:
            recent[tuple(row[name] for name in NAMES[table])].append(row)

    sources = [source for source in sources_of(live) if (source.every or 0) <= EVERY_SECONDS]
    plan, sampler = live.plan, Sampler(sources, keep, every=EVERY_SECONDS / 2)
    units = [*(worker.ranks for worker in plan.workers), *([router] for router in plan.routers)]
    with TaskGroup() as tasks:
        sampler.start(tasks)
        while True:
            time.sleep(EVERY_SECONDS)
            problems = {source.name: why for source, why in sampler.problems.items()}
            fresh = defaultdict(list)
            for rows in (list(rows.copy()) for rows in recent.copy().values()):
                last = rows[-1] if rows else {"time": 0}
                has_failed = "rank" in last and last["process"] in problems
                if time.time() - last["time"] < STALE_SECONDS and not has_failed:
                    fresh[last.get("process")].append(rows)
            yield [
                activity_of(
                    unit[0],
                    [rows for process in unit for rows in fresh[process.name]],
                    problems.get(unit[0].name, ""),
                )
                for unit in units
            ]


def activity_of(leader: Process, series: Sequence[Sequence[Row]], problem: str) -> Activity:
    """Sums up a worker from the recent samples of each of its ranks and GPUs."""
    in_prefill, generating = _rate(series, "forward_seconds"), _rate(series, "next_token_seconds")
    is_idle = not (in_prefill or generating)
    current = [rows[-1] for rows in series if not _is_stale(rows, is_idle=is_idle)]

    def latest(combine: Callable[[list[float]], float], *columns: str) -> float | None:
        values = [row[column] for row in current for column in columns if column in row]
        return combine(values) if values else None

    # SGLang's gauge leaves out the requests that it has just admitted. Its timers gain a second
    # in each second for each running request.
    if leader.role == "prefill" and any("logged_throughput" in rows[-1] for rows in series):
        running = in_prefill
    elif generating is not None:
        running = generating + (in_prefill or 0)
    else:
        running = latest(sum, "running")
    throttled = latest(lambda shares: sum(share >= 0.1 for share in shares), "throttled")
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


def _is_stale(rows: Sequence[Row], *, is_idle: bool) -> bool:
    """Tells whether a rank's gauges are from before these samples, and may be wrong by now."""
    last = rows[-1]
    has_moved = not all(itertools.starmap(repeats_stale_gauges, itertools.pairwise([*rows, last])))
    shows_idle = not any(last.get(name) for name in ("running", "waiting", "unadmitted"))
    return not has_moved and not (is_idle and shows_idle)


def _rate(series: Sequence[Sequence[Row]], column: str) -> float | None:
    """Returns how fast a counter rises in a second, summed over the ranks that have it."""
    rates = []
    for rows in series:
        first, last = rows[-_RATE_SAMPLES:][0], rows[-1]
        if column in first and column in last and last["time"] > first["time"]:
            rates.append(max(last[column] - first[column], 0) / (last["time"] - first["time"]))
    return sum(rates) if rates else None
