"""The layouts that `orch tune` may try, and what it has measured of each."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from orchestrator.results import Point
from orchestrator.results.load_level import LoadLevel, best_level, load_levels_of
from orchestrator.results.schema.records import Setback
from orchestrator.spec.schema.slo import Slo

# The most workers in one role. No finer ratio makes a difference that can be measured.
MAX_WORKERS = 32
# How many times a launch, or a point, is tried before its failure is believed.
ATTEMPTS = 2
# A layout is given up after this many failed launches and invalid points in all.
MAX_SETBACKS = 6
# A topology's name may be no longer than this, so a trial runs under the end of its layout's name.
MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class WorkerShape:
    """A kind of worker: its role, with all its settings."""

    role: str
    identity: Hashable  # Workers with equal identities perform alike, in any layout.
    gpus: int
    reserved_gpus: int  # the GPUs that it keeps from others: whole hosts, unless it is packed
    ranks: int = 1  # the number of DP attention ranks
    request_limit: float = math.inf  # the most requests that it runs at once
    max_workers: int = MAX_WORKERS  # This is lower if the role is pinned to hosts.


@dataclass(frozen=True)
class LayoutShape:
    """Each role's worker settings, without the numbers of workers, which `orch tune` varies."""

    entry: tuple[str, ...]  # the path of the suite's entry that it comes from
    workers: tuple[WorkerShape, ...]  # prefill and decode, or one aggregated server
    start_concurrency: int
    max_concurrency: int
    overhead_gpus: int = 0  # the GPUs of hosts that are dedicated to a front end or a service


@dataclass(frozen=True)
class Layout:
    """Each role's worker settings and number of workers, such as 2 TP4 prefill and 1 TP8 decode."""

    shape: LayoutShape
    counts: tuple[int, ...]

    @property
    def path(self) -> tuple[str, ...]:
        """The layout's folder below the search's folder, such as ("decode.mtp=1", "2P1D")."""
        is_disaggregated = len(self.counts) > 1
        return (*self.shape.entry, "{}P{}D".format(*self.counts) if is_disaggregated else "server")

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def roles(self) -> list[tuple[WorkerShape, int]]:
        """Each role's kind of worker, with the number of those workers."""
        return list(zip(self.shape.workers, self.counts, strict=True))

    @property
    def gpus(self) -> int:
        return sum(count * worker.gpus for worker, count in self.roles)

    @property
    def reserved_gpus(self) -> int:
        """The GPUs that the layout keeps from others, including idle GPUs on its hosts."""
        for_workers = sum(count * worker.reserved_gpus for worker, count in self.roles)
        return self.shape.overhead_gpus + for_workers

    @property
    def log_ratio(self) -> float:
        """The logarithm of the number of prefill workers over the number of decode workers."""
        return math.log(self.counts[0] / self.counts[-1])


@dataclass(frozen=True)
class SearchSpace:
    """The worker settings and GPU limits that `orch tune` searches, and how it measures them."""

    shapes: Sequence[LayoutShape]
    max_gpus: int  # the most that the workers of one layout may use
    host_gpus: float  # the GPUs that the hosts have, or infinity if no hosts are named
    slo: Slo | None
    repeats: int = 2  # how many times each layout's best point is measured
    requests_per_stream: int = 10  # in one point
    has_fixed_request_count: bool = False  # whether --num-prompts was given
    think_seconds: float = 0  # the mean pause before a request

    def layouts(self, shape: LayoutShape) -> Iterator[Layout]:
        """Yield the worker settings in `shape` with every count of workers that fits the GPUs.

        A multiple of smaller counts, such as 2P2D, is left out: it has the same throughput per GPU.
        """
        ranges = (range(1, min(worker.max_workers, self.max_gpus) + 1) for worker in shape.workers)
        for counts in itertools.product(*ranges):
            layout = Layout(shape, counts)
            if math.gcd(*counts) == 1 and self._fits(layout):
                yield layout

    def _fits(self, layout: Layout) -> bool:
        return layout.gpus <= self.max_gpus and layout.reserved_gpus <= self.host_gpus


@dataclass(frozen=True)
class LayoutResult:
    """The points that one layout has given so far, and its failed launches and invalid points."""

    layout: Layout
    points: Sequence[Point] = ()
    setbacks: Sequence[Setback] = ()

    @cached_property
    def levels(self) -> list[LoadLevel]:
        """The points, grouped by concurrency, from the lowest concurrency to the highest."""
        return load_levels_of(self.points)

    @cached_property
    def failed_attempts(self) -> Counter[int | None]:
        """The number of invalid points at each concurrency. The key None counts failed launches."""
        return Counter(setback.concurrency for setback in self.setbacks)

    @property
    def has_valid_level(self) -> bool:
        return any(level.is_valid for level in self.levels)

    @property
    def has_failed(self) -> bool:
        """Whether the layout is given up, after too many failed launches or invalid points."""
        allowed = MAX_SETBACKS if self.has_valid_level else 2 * ATTEMPTS
        return self.failed_attempts[None] >= ATTEMPTS or len(self.setbacks) >= allowed

    def best(self, slo: Slo | None) -> LoadLevel | None:
        """Return the points of the concurrency with the most throughput within the SLO, or None."""
        return best_level(self.levels, slo)


def best_throughput(results: Iterable[LayoutResult], slo: Slo | None) -> float:
    """Return the most throughput per GPU that any of these layouts has within the SLO, or 0."""
    best = best_level((level for result in results for level in result.levels), slo)
    return best.throughput if best else 0


def leader_of(results: Iterable[LayoutResult], slo: Slo | None) -> LayoutResult | None:
    """Return the layout with the most throughput within the SLO, or None if all miss the SLO."""
    within_slo = (result for result in results if result.best(slo))
    return max(within_slo, key=lambda result: best_throughput([result], slo), default=None)
