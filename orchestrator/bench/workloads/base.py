"""What a sweep needs from a kind of workload."""

from abc import ABC, abstractmethod
from typing import ClassVar

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers import Observer
from orchestrator.bench.tokenization.vocabulary import TemplateUse, Vocabulary
from orchestrator.results import Point, Reason
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.sweep import Sweep


class Workload(ABC):
    observers: ClassVar[tuple[type[Observer], ...]]  # these run in addition to OBSERVERS

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    @property
    @abstractmethod
    def template_use(self) -> TemplateUse:
        """Whether its vocabulary needs the model's chat template."""

    @abstractmethod
    def refuse_unfit(self, plan: Plan | None, *, here: bool) -> None:
        """Raises for what is known, before any host is asked, to spoil the sweep.

        `here` says that this machine will run the sweep, and so must have what that needs.
        """

    def refuse_unbuildable(self, vocabulary: Vocabulary, plan: Plan | None) -> None:  # noqa: B027
        """Raises if its requests cannot be made with this tokenizer."""

    @abstractmethod
    def run(self, attempt: Attempt, observer: Observer) -> Measurement:
        """Makes the load. It calls the observer's `begin` and `tick` for each stage."""

    def described(self, point: Point) -> Point:
        """The point with any fields that are this workload's own."""
        return point

    def judge(self, point: Point) -> list[Reason]:
        return []
