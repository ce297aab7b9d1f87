"""Defines what a rule is: a small check on a draft plan, with a stable code."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from orchestrator.spec.diagnostics import Level, Origin
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan.model import Plan

Subject = TypeVar("Subject")


@dataclass(frozen=True, eq=False)
class Draft:
    """A plan that has not been checked against the rules yet, with what it was compiled from."""

    plan: Plan
    topology: LayeredTopology
    cluster: ClusterFile


@dataclass(frozen=True)
class Finding:
    """One mistake that a rule has found, how to fix it, and where it was written."""

    message: str
    remedy: str
    origin: Origin | None
    level: Level | None = None  # replaces the rule's level, such as when the evidence is weaker


Check = Callable[[Subject], Iterable[Finding]]


@dataclass(frozen=True)
class Rule:
    code: str
    # What is sure to fail is an error. What others have reported, or what depends on the image, is
    # a warning.
    level: Level
    reason: str  # what `orch explain CODE` prints
    source: str  # the public evidence, such as an upstream issue
    check: Check[Draft]


def rule(
    code: str, level: Level, source: str, over: Callable[[Draft], Iterable[Subject]]
) -> Callable[[Check[Subject]], Rule]:
    """Return a decorator that turns a checking function into a `Rule`.

    `over` selects from a draft the things to check, such as each flag, and the function is called
    with each of them. The function's docstring becomes the reason that users are shown.
    """

    def make(check: Check[Subject]) -> Rule:
        def check_all(draft: Draft) -> list[Finding]:
            return [finding for subject in over(draft) for finding in check(subject)]

        reason = " ".join((inspect.getdoc(check) or "").split())
        return Rule(code, level, reason, source, check_all)

    return make


def whole(draft: Draft) -> list[Draft]:
    """Return `[draft]`, so that a validation rule runs once on the whole unchecked plan."""
    return [draft]


def rules_in(*modules: object) -> list[Rule]:
    """Return the rules that these modules define, in their order."""
    return [value for module in modules for value in vars(module).values() if type(value) is Rule]
