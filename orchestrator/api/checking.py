"""Checks the nodes."""

from typing import NamedTuple, Unpack

from orchestrator.api.arguments import (
    AnyPath,
    InputKeywords,
    OnEvent,
    inputs_from,
)
from orchestrator.api.deployments import controller_for
from orchestrator.deploy.doctor.findings import Findings, as_diagnostics
from orchestrator.deploy.starting.preflight import examine_cluster, examine_for
from orchestrator.progress.events import Progress
from orchestrator.spec.diagnostics import Diagnostic


class Checkup(NamedTuple):
    checks: Findings  # by host
    diagnostics: list[Diagnostic]  # for the checks that did not pass


def doctor(
    topology: AnyPath | None = None,
    *,
    sim: bool = False,
    on_event: OnEvent | None = None,
    **keywords: Unpack[InputKeywords],
) -> Checkup:
    """Checks every node, and with a topology also what that needs. It starts no server."""
    controller, inputs = controller_for(on_event), inputs_from(topology, **keywords)
    suite, cluster = inputs.load_suite() if topology else (None, inputs.load_cluster())
    with controller.reporter.steps() as show:
        show(Progress("checking the nodes"))
        if suite:
            findings, of_the_model = examine_for(controller, suite, cluster, simulated=sim)
        else:
            findings, of_the_model = examine_cluster(controller, cluster), []
    return Checkup(findings, [*as_diagnostics(findings), *of_the_model])
