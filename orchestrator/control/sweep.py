"""Measures an endpoint at each concurrency, and stores each point as it completes."""

import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from orchestrator.bench.figures import compute_figures
from orchestrator.bench.generator import LoadGenerator, raise_file_limit
from orchestrator.bench.messages import Batch, Report, Target
from orchestrator.bench.verdict import judge
from orchestrator.bench.vocabulary import Vocabulary
from orchestrator.bench.workload import build_workload
from orchestrator.control.fleet import Fleet
from orchestrator.control.watch import Watcher, observe_all
from orchestrator.diagnostics import InputError, Origin, RunError
from orchestrator.plan import Plan, Sweep
from orchestrator.store.deployments import Deployment
from orchestrator.store.runs import RunFolder

Point = dict[str, Any]
# Gets what is being sent, how many requests have finished, and of how many.
ShowProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Subject:
    """What is measured. It has a plan if it is orch's own deployment."""

    url: str
    model: str
    simulated: bool = False
    plan: Plan | None = None
    lost: Callable[[], Sequence[str]] = tuple  # a sentence for each process that has died


def foreign_subject(url: str, model: str) -> Subject:
    """`url` may be the server's root, its /v1, or the completions endpoint itself."""
    root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url if "://" in url else f"http://{url}")
    try:
        parts = urlsplit(root)
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", root, re.ASCII):
            raise ValueError
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), timeout=15).close()
    except ValueError:
        message, remedy = f'"{url}" is not a server\'s URL', "Write it like http://node01:30000."
        raise InputError.of("bad-value", message, remedy, Origin("--url")) from None
    except OSError as error:
        message = f"cannot connect to {root}: {error.strerror or error}"
        raise RunError.of("unreachable", message, "Check --url, and that it is up.") from None
    return Subject(root, model)


def refuse_oversized(plan: Plan, sweep: Sweep) -> None:
    if plan.sized_for and (highest := max(sweep.concurrency)) > plan.sized_for:
        raise InputError.of(
            "concurrency-too-high",
            f"concurrency {highest} is above {plan.sized_for}, which the limits of "
            f"{plan.name}'s servers were derived from",
            f"Sweep up to {plan.sized_for}, or relaunch: `orch down`, then `orch up` with "
            f"--conc {highest}.",
        )
    if plan.context_length and sweep.isl + sweep.osl >= plan.context_length:
        raise InputError.of(
            "request-too-long",
            f"{sweep.isl} in + {sweep.osl} out does not fit the servers' context of "
            f"{plan.context_length} tokens",
            "Lower --isl or --osl, or relaunch with a higher limits.context_length.",
        )


@contextmanager
def watched(deployment: Deployment, fleet: Fleet) -> Iterator[Subject]:
    plan = deployment.plan
    if not deployment.ready:
        remedy = "Let `orch up` finish, or run it again."
        raise RunError.of("not-ready", f"{plan.name} is not ready yet", remedy)
    for name, seen in observe_all(deployment, fleet).items():
        if seen.state in ("exited", "absent"):
            remedy = f"{seen.last_lines}\nRun `orch down`, then `orch up` again.".strip()
            raise RunError.of("process-exited", f"{name} {seen.ending}", remedy)
    with Watcher(deployment, fleet) as watcher:

        def lost() -> list[str]:
            return [f"{p.name} on {p.host} {seen.ending}" for p, seen in watcher.in_state("exited")]

        yield Subject(plan.url, plan.served_as, deployment.simulated, plan, lost)


def run_sweep(
    subject: Subject, sweep: Sweep, vocabulary: Vocabulary, folder: RunFolder, show: ShowProgress
) -> Iterator[Point]:
    """Stops after the point in which a process died."""
    raise_file_limit(max(sweep.concurrency))
    target = Target(subject.url, subject.model, sweep.stall_timeout)
    description = {"url": subject.url, "model": subject.model, "simulated": subject.simulated}
    folder.write_run({"orch": version("orch"), **description, "sweep": sweep, "plan": subject.plan})

    def send(generator: LoadGenerator, batch: Batch, label: str) -> Report:
        def carry_on(finished: int) -> bool:
            show(label, finished, len(batch.requests))
            return not subject.lost()

        carry_on(0)
        return generator.run(batch, carry_on)

    for concurrency in sweep.concurrency:
        workload = build_workload(sweep, concurrency, vocabulary, target)
        with LoadGenerator() as generator:
            send(generator, workload.warmup, f"concurrency {concurrency}, warm-up")
            report = send(generator, workload.measured, f"concurrency {concurrency}")
        figures = compute_figures(workload.measured, report, vocabulary.name)
        benchmark_only = subject.plan.benchmark_only if subject.plan else ()
        verdict = judge(figures, report.examples, subject.lost(), benchmark_only)
        point = {
            "simulated": subject.simulated or report.simulated,
            **verdict._asdict(),
            "isl": sweep.isl,
            "osl": sweep.osl,
            "range_ratio": sweep.range_ratio,
            "repeat": 1,
            "gpus": {g.role: g.workers * g.gpus for g in subject.plan.groups}
            if subject.plan
            else {},
            **figures,
        }
        folder.write_point(point)
        yield point
        if subject.lost():
            return
