"""The interface that a sweep needs from each kind of workload."""

from abc import ABC, abstractmethod
from typing import ClassVar

from orchestrator.bench.attempt import Attempt, Observer
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.tokenization.vocabulary import TemplateUse, Vocabulary
from orchestrator.results import Point, Reason
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.sweep import Sweep


class Workload(ABC):
    """One kind of traffic: how to check its settings, send it, and judge the point it gives."""

    observers: ClassVar[tuple[type[Observer], ...]]  # These run after those in OBSERVERS.

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    @property
    @abstractmethod
    def template_use(self) -> TemplateUse:
        """Whether the model's chat template is needed to make this workload's prompts."""

    @abstractmethod
    def check_settings(self, plan: Plan | None, *, here: bool) -> None:
        """Raise InputError if the sweep's settings cannot work for this workload. Ask no host.

        `here` says that this machine will run the sweep, and so must have the programs for it.
        """

    def check_prompts(self, vocabulary: Vocabulary, plan: Plan | None) -> None:  # noqa: B027
        """Raise InputError if this workload's prompts cannot be made with this tokenizer."""

    @abstractmethod
    def run(self, attempt: Attempt) -> Measurement:
        """Send one point's traffic, and return the times of the requests that are measured.

        Call `attempt.begin_stage` before any warm-up and before the measured traffic, and call
        `attempt.tick` often during both.
        """

    def add_fields(self, point: Point) -> Point:
        """Return the point with the fields that only this kind of workload sets."""
        return point

    def judge(self, point: Point) -> list[Reason]:
        """Return the reasons for the point's verdict that only this kind of workload can give."""
        return []
