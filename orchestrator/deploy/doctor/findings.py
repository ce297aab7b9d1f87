"""The results of the checks on nodes, and how they become diagnostics."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from orchestrator.deploy.doctor.survey import Survey
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.spec.diagnostics import Diagnostic, Level, RunError

_MAX_HOSTS_NAMED = 8

CheckStatus = Literal["ok", "warning", "failed", "not run"]


class Check(NamedTuple):
    """The result of one check on one host. `check` is the check's name, such as "gpus"."""

    check: str
    status: CheckStatus
    detail: str
    remedy: str = ""


Findings = dict[str, list[Check]]  # by host
Surveys = Mapping[str, Survey | RunError]  # by host, with an error for one that did not answer


def check_all_nodes(
    fleet: Fleet, surveys: Surveys, examine: Callable[[Node], Iterable[Check]]
) -> Findings:
    """Run `examine` on all nodes at once. A node that does not answer fails the "reach" check."""

    def check_node(node: Node) -> list[Check]:
        answer = surveys[node.host]
        if isinstance(answer, RunError):
            raise answer
        return list(examine(node))

    return {
        host: [_unreachable(host, outcome)] if isinstance(outcome, RunError) else outcome
        for host, outcome in fleet.attempt(check_node).items()
    }


def _unreachable(host: str, error: RunError) -> Check:
    first = error.diagnostics[0]
    return Check("reach", "failed", first.message.removeprefix(f"{host}: "), first.remedy)


def as_diagnostics(findings: Findings) -> list[Diagnostic]:
    """Return one diagnostic for each distinct problem, naming the hosts that have it."""
    hosts: dict[Check, list[str]] = {}
    for host, results in findings.items():
        for result in dict.fromkeys(results):
            if result.status != "ok":
                hosts.setdefault(result, []).append(host)
    diagnostics = []
    for result, named in hosts.items():
        level: Level = "error" if result.status == "failed" else "warning"
        where = ", ".join(named[:_MAX_HOSTS_NAMED])
        if len(named) > _MAX_HOSTS_NAMED:
            where += f" and {len(named) - _MAX_HOSTS_NAMED} more"
        what = f"{result.check} not checked: " if result.status == "not run" else ""
        message = f"{where}: {what}{result.detail}"
        diagnostics.append(Diagnostic(level, f"node-{result.check}", message, result.remedy))
    return diagnostics
