"""The life of one point: its observers start, its workload runs, and the evidence is weighed."""

import time
from typing import Any, NamedTuple

import msgspec

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.figures import compute_figures
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers import OBSERVERS, Observer, Stage
from orchestrator.bench.workloads import workload_of
from orchestrator.results import Point
from orchestrator.results.verdict import judge_requests, with_verdict
from orchestrator.spec.plan.secrets import mask

SETTLE_SECONDS = 1.5


class Measured(NamedTuple):
    point: Point
    documents: dict[str, Any]  # that its observers want stored with it


class _AllObservers(Observer):
    def __init__(self, attempt: Attempt, each: list[Observer]) -> None:
        super().__init__(attempt)
        self._each = each

    def begin(self, stage: Stage) -> None:
        for observer in self._each:
            observer.begin(stage)

    def tick(self, finished: int, seconds: float) -> None:
        for observer in self._each:
            observer.tick(finished, seconds)


def measure_point(attempt: Attempt) -> Measured:
    workload, server = workload_of(attempt.sweep), attempt.server
    observers = [kind(attempt) for kind in (*OBSERVERS, *workload.observers)]
    for observer in observers:
        observer.start()
    measurement = workload.run(attempt, _AllObservers(attempt, observers))
    point = workload.described(_figures(attempt, measurement))
    if point.failed and server.plan:
        _wait_for_a_death(attempt)

    examples = {cause: mask(text, server.secrets) for cause, text in measurement.examples.items()}
    reasons = list(judge_requests(point, examples))
    documents: dict[str, Any] = {}
    reasons += workload.judge(with_verdict(point, reasons))
    was_cut_short = attempt.must_stop()
    for observer in observers:
        evidence = observer.stop(
            with_verdict(point, [*reasons, *attempt.reasons_to_stop]), measurement
        )
        point = msgspec.structs.replace(point, **evidence.fields)
        reasons += evidence.reasons
        documents |= evidence.documents
    # Whatever cut a point short also explains all else that is wrong with it.
    weighed = [*([] if was_cut_short else reasons), *attempt.reasons_to_stop]
    return Measured(
        with_verdict(
            point,
            [
                *attempt.notes,
                *weighed,
                *(server.monitor.unwatched_hosts() if server.monitor else []),
            ],
        ),
        documents,
    )


def _figures(attempt: Attempt, measurement: Measurement) -> Point:
    plan = attempt.server.plan
    simulated = attempt.is_simulated(measurement)
    return msgspec.structs.replace(
        compute_figures(measurement, attempt.sweep, attempt.vocabulary.name, simulated=simulated),
        repeat=attempt.slot.repeat,
        launch=attempt.server.launch,
        is_one_of_rates=bool(attempt.slot.rate),
        gpus={group.role: group.workers * group.gpus for group in plan.groups} if plan else {},
        shared_gpus=plan.shared_gpus if plan else 0,
        hosts={process.name: process.host for process in plan.processes} if plan else {},
    )


def _wait_for_a_death(attempt: Attempt) -> None:
    """Requests fail a moment before the death that caused it can be seen."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while time.monotonic() < deadline and not attempt.must_stop():
        time.sleep(0.05)
