"""What the checks find, and how that is told."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from orchestrator.deploy.doctor.survey import Survey
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.spec.diagnostics import Diagnostic, Level, RunError

CheckStatus = Literal["ok", "warning", "failed", "not run"]


class Check(NamedTuple):
    check: str
    status: CheckStatus
    detail: str
    remedy: str = ""


Findings = dict[str, list[Check]]  # by host
Surveys = Mapping[str, Survey | RunError]


def gathered(
    fleet: Fleet, surveys: Surveys, examine: Callable[[Node], Iterable[Check]]
) -> Findings:
    """Examines every node at once. One that does not answer fails a check of its own."""

    def results(node: Node) -> list[Check]:
        if isinstance(found := surveys[node.host], RunError):
            raise found
        return list(examine(node))

    return {
        host: [_unreachable(host, found)] if isinstance(found, RunError) else found
        for host, found in fleet.attempt(results).items()
    }


def _unreachable(host: str, error: RunError) -> Check:
    first = error.diagnostics[0]
    return Check("reach", "failed", first.message.removeprefix(f"{host}: "), first.remedy)


def as_diagnostics(findings: Findings) -> list[Diagnostic]:
    """Gives one diagnostic for each distinct problem, with the hosts that have it."""
    hosts: dict[Check, list[str]] = {}
    for host, results in findings.items():
        for result in dict.fromkeys(results):
            if result.status != "ok":
                hosts.setdefault(result, []).append(host)
    diagnostics = []
    for result, named in hosts.items():
        level: Level = "error" if result.status == "failed" else "warning"
        where = ", ".join(named[:8]) + (f" and {len(named) - 8} more" if len(named) > 8 else "")
        what = f"{result.check} not checked: " if result.status == "not run" else ""
        message = f"{where}: {what}{result.detail}"
        diagnostics.append(Diagnostic(level, f"node-{result.check}", message, result.remedy))
    return diagnostics
