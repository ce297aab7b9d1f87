"""Rules: small checks on a compiled plan, each with a stable code."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.spec.diagnostics import Level, Origin
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan.model import Plan

Judged = TypeVar("Judged")


@dataclass(frozen=True, eq=False)
class Draft:
    """A plan that no rule has judged yet, with what it was compiled from."""

    plan: Plan
    topology: LayeredTopology
    cluster: ClusterFile


@dataclass(frozen=True)
class Finding:
    message: str
    remedy: str
    origin: Origin | None
    level: Level | None = None  # in place of the rule's, when the evidence is weaker


Check = Callable[[Judged], Iterable[Finding]]


@dataclass(frozen=True)
class Rule:
    code: str
    level: Level  # what will fail is an error; what is reported or depends on the image, a warning
    reason: str
    source: str
    check: Check[Draft]


def rule(
    code: str, level: Level, source: str, over: Callable[[Draft], Iterable[Judged]]
) -> Callable[[Check[Judged]], Rule]:
    """Makes a rule of a function, whose docstring is the reason. `over` gives what it judges."""

    def make(check: Check[Judged]) -> Rule:
        def check_all(draft: Draft) -> list[Finding]:
            return [finding for judged in over(draft) for finding in check(judged)]

        reason = " ".join((inspect.getdoc(check) or "").split())
        return Rule(code, level, reason, source, check_all)

    return make


def whole(draft: Draft) -> list[Draft]:
    return [draft]


def rules_in(*modules: object) -> list[Rule]:
    return [found for module in modules for found in vars(module).values() if type(found) is Rule]
