"""The layouts that a search may try, and the trials that it has made of them."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from orchestrator.results import Point
from orchestrator.results.load_level import LoadLevel, load_levels_of
from orchestrator.results.schema.records import Setback
from orchestrator.spec.schema.slo import Slo

MOST_WORKERS = 32  # of a role. No finer ratio makes a difference that can be measured.
ATTEMPTS = 2  # at a launch, or at a point
MOST_SETBACKS = 6


@dataclass(frozen=True)
class Shape:
    """One worker of a role, with all its settings."""

    role: str
    identity: Hashable  # Workers that have the same one perform alike, in any family.
    gpus: int
    footprint: int  # the GPUs that it keeps from others, which is whole hosts unless it is packed
    ranks: int = 1  # of DP attention
    request_limit: float = math.inf
    most: int = MOST_WORKERS  # It is fewer where the role is pinned to hosts.


@dataclass(frozen=True)
class Family:
    """Layouts that differ only in their worker counts."""

    entry: tuple[str, ...]
    shapes: tuple[Shape, ...]  # prefill's and decode's, or the server's
    start: int  # These two are concurrencies.
    ceiling: int
    overhead: int = 0  # the GPUs of hosts that are dedicated to a front end or a service


@dataclass(frozen=True)
class Candidate:
    family: Family
    workers: tuple[int, ...]

    @property
    def path(self) -> tuple[str, ...]:
        counts = "{}P{}D".format(*self.workers) if self.workers[1:] else "server"
        return (*self.family.entry, counts)

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def gpus(self) -> int:
        return sum(count * shape.gpus for shape, count in self.roles)

    @property
    def footprint(self) -> int:
        return self.family.overhead + sum(count * shape.footprint for shape, count in self.roles)

    @property
    def roles(self) -> list[tuple[Shape, int]]:
        return list(zip(self.family.shapes, self.workers, strict=True))

    @property
    def ratio(self) -> float:
        """The logarithm of prefill's workers over decode's."""
        return math.log(self.workers[0] / self.workers[-1])


@dataclass(frozen=True)
class Space:
    families: Sequence[Family]
    gpus: int
    room: float  # the GPUs that the hosts have
    slo: Slo | None
    repeats: int = 2  # of each trial's best point
    per_stream: int = 10  # the requests of a point
    is_count_fixed: bool = False
    pause: float = 0  # the mean think time before a request, in seconds

    def candidates(self, family: Family) -> Iterator[Candidate]:
        """A multiple of a layout is left out, as it has the same throughput for each GPU."""
        counts = (range(1, min(shape.most, self.gpus) + 1) for shape in family.shapes)
        for workers in itertools.product(*counts):
            found = Candidate(family, workers)
            if math.gcd(*workers) == 1 and found.gpus <= self.gpus and found.footprint <= self.room:
                yield found


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    points: Sequence[Point] = ()
    setbacks: Sequence[Setback] = ()

    @cached_property
    def loads(self) -> list[LoadLevel]:
        return load_levels_of(self.points)

    @cached_property
    def attempts(self) -> Counter[int | None]:
        """Counts those that have failed, by concurrency."""
        return Counter(setback.concurrency for setback in self.setbacks)

    @property
    def has_failed(self) -> bool:
        is_barren = not any(load.is_valid for load in self.loads)
        most = 2 * ATTEMPTS if is_barren else MOST_SETBACKS
        return self.attempts[None] >= ATTEMPTS or len(self.setbacks) >= most

    def best(self, slo: Slo | None) -> LoadLevel | None:
        within = (load for load in self.loads if load.meets(slo))
        return max(within, key=attrgetter("throughput"), default=None)


def best_throughput(trials: Sequence[Trial], slo: Slo | None) -> float:
    return max((best.throughput for trial in trials if (best := trial.best(slo))), default=0)
