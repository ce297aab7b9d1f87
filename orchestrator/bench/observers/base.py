"""The calls that an observer gets in the life of one point."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.load.generator import Measurement
from orchestrator.results import Point, Reason


class Stage(NamedTuple):
    """A stretch of load: the warm-up, or what is measured."""

    is_measured: bool
    is_full: bool = True  # whether it reaches the point's concurrency


@dataclass(frozen=True)
class Evidence:
    reasons: list[Reason] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # of the point, with their new values
    # JSON documents to store with the point, by the subfolder of the run that they go to.
    documents: dict[str, Any] = field(default_factory=dict)


class Observer:
    """One is made for each point. It may end the sweep with `attempt.stop_sweep`."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def start(self) -> None:
        """Called before any load."""

    def begin(self, stage: Stage) -> None:
        """Called before each stage."""

    def tick(self, finished: int, seconds: float) -> None:
        """Called a few times a second, with the requests that the stage has finished so far."""

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        """Called after the load, even if a worker was lost. The point has the verdict so far."""
        return Evidence()
