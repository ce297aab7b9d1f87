"""The documents of a run's folder, apart from its points."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.difference import Difference
from orchestrator.spec.plan.fit import Capacity
from orchestrator.spec.schema.sweep import Sweep


@dataclass(frozen=True)
class RunRecord:
    """What was measured, and on what."""

    name: str
    url: str
    model: str
    simulated: bool
    sweep: Sweep
    plan: Plan | None = None  # None for a server that orch did not start
    versions: dict[str, str] = field(default_factory=dict)
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)
    disagreements: list[str] = field(default_factory=list)  # of the workers' reports with the plan
    capacities: list[Capacity] = field(default_factory=list)
    is_profile: bool = False  # `orch profile` made it, so its point is not a measurement.

    @property
    def software(self) -> dict[str, str | None]:
        """What the servers said that they ran. A tag or a path may hide a change of either."""
        digests = {
            digest
            for node in self.nodes.values()
            for digest in (node.get("image_digest"), *node.get("image_digests", {}).values())
            if digest
        }
        return {
            "reported version": self.versions.get(self.plan.engine) if self.plan else None,
            "image digest": " ".join(sorted(digests)) or None,
        }


@dataclass(frozen=True)
class SuiteRecord:
    name: str
    # Each entry is the parts of its name. They are in the order of the suite's file.
    entries: list[Annotated[list[str], Meta(min_length=1)]]
    failures: dict[str, str] = field(default_factory=dict)  # by entry


@dataclass(frozen=True)
class Accuracy:
    """lm-eval's score on one task or group of tasks."""

    task: str
    metric: str
    score: float
    threshold: float | None
    passed: bool
    concurrency: int  # that the samples could reach
    peak_concurrency: int = 0  # that was asked for
    simulated: bool = False
    samples: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    lm_eval: str | None = None  # its version
    # Between the launch that was evaluated and the one that was swept.
    differences: list[Difference] = field(default_factory=list)
    stderr: float | None = None  # lm-eval's standard error of the score
    higher_is_better: bool = True

    @property
    def uncertainty(self) -> float | None:
        """The standard error to judge the score by, or None if nothing shows it."""
        if not self.samples or not 0 <= self.score <= 1:
            return self.stderr
        stderr = self.stderr
        if stderr is None:
            # No score between 0 and 1 has a larger error than a share of right answers has.
            stderr = math.sqrt(self.score * (1 - self.score) / self.samples)
        # lm-eval gives a perfect score an error of 0, even if it has only five samples.
        return max(stderr, 1 / self.samples)


@dataclass(frozen=True)
class AcceptedBaseline:
    """Marks a run that the user accepted as the baseline of a gate."""

    time: float


@dataclass(frozen=True)
class Setback:
    concurrency: int | None  # It is None if no point came of it, as when a launch fails.
    why: str


@dataclass
class TrialRecord:
    name: str
    predicted: float | None = None  # tokens a second for each GPU
    loads: int = 0
    setbacks: list[Setback] = field(default_factory=list)


@dataclass
class TuneRecord:
    """What a search cannot read again from its trials' own folders."""

    trials: list[TrialRecord] = field(default_factory=list)
    account: list[str] = field(default_factory=list)  # of what was not measured, in sentences
    # By name, why each trial that could change the answer was not measured.
    missing: dict[str, str] = field(default_factory=dict)
