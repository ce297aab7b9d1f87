"""Says which process failed first, and why. Those that fell after it only hide the cause."""

import contextlib
from collections.abc import Mapping

from orchestrator.adapters.failures import Failure, read_failure
from orchestrator.adapters.failures.causes import explain_signal
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.launches import process_id
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.watching.watcher import Observation, observe
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.secrets import mask, secrets_of

HEAD_BYTES = 1 << 17  # the network libraries warn as they start
TAIL_BYTES = 1 << 19
MOST_CLUES = 3

Seen = Mapping[str, Observation]
Logs = Mapping[str, str]

_VANISHED = "Its supervisor went with it. Check `uptime` there, and who else uses the node."
_UNKNOWN = "orch does not know this failure. Read its whole log, or look around with --keep."


def diagnose(record: DeploymentRecord, fleet: Fleet, seen: Seen) -> list[Diagnostic]:
    """Explains the failure of a deployment in which a process has ended."""
    return explain_deaths(record.plan, *_gather(record, fleet, seen))


def read_living(record: DeploymentRecord, fleet: Fleet, seen: Seen) -> dict[str, Failure]:
    """Reads each log, by name. It is for a hang or failed requests, when no process has ended."""
    plan, logs = record.plan, _gather(record, fleet, seen)[1]
    return {p.name: read_failure(logs.get(p.name, ""), plan, p) for p in plan.processes}


def clues(plan: Plan, failures: Mapping[str, Failure]) -> list[Diagnostic]:
    """Quotes the logs that say the most. Processes with the same cause are quoted once."""
    telling: dict[object, str] = {}
    for name, found in failures.items():
        if found.cause or (found.errors and not found.was_survived):
            telling.setdefault(found.cause or name, name)
    names = sorted(telling.values(), key=lambda name: not _cause_in(failures[name]))
    return [
        Diagnostic("note", "log-line", f"{_place(plan.by_name[name])} logged", str(failures[name]))
        for name in names[:MOST_CLUES]
    ]


def explain_deaths(plan: Plan, seen: Seen, logs: Logs) -> list[Diagnostic]:
    dead = [process for process in plan.processes if seen[process.name].state == "exited"]
    dead.sort(key=lambda process: seen[process.name].ended_at or 0)
    failures = {
        p.name: read_failure(logs.get(p.name, ""), plan, p, has_died=p in dead)
        for p in plan.processes
    }
    # A rank may log its error and then hang, while its peers die of it.
    failing = [process for process in plan.processes if failures[process.name].is_dying]
    # mpirun sends its daemons home when a rank fails, wherever that rank was.
    dismissed = [p for p in dead if p.follows_mpi_leader and seen[p.name].exit_status == 0]
    suspects = [
        _most_telling(plan, p, failures) if p in dismissed or (p.spans and not p.rank) else p
        for p in (*dead, *failing)
    ]
    first = next((p for p in suspects if not failures[p.name].is_casualty), suspects[0])
    dead = [process for process in dead if process not in dismissed]
    about = seen[first.name]
    still = "" if first in dismissed else ", and is still running"
    ending = about.ending if first in dead else f"failed{still}"
    after = f" after {about.seconds:.0f} s" if about.seconds and about.ended_at else ""
    casualties = [f"{_place(p)} {seen[p.name].ending}" for p in dead if p != first]
    message = f"{_place(first)} {ending}{after}" + (", the first to fail" if casualties else "")
    notes = [Diagnostic("note", "casualty", f"then {casualty}") for casualty in casualties]
    evidence = _evidence(about, failures[first.name])
    return [Diagnostic("error", "process-exited", message, evidence), *notes]


def _most_telling(plan: Plan, part: Process, failures: Mapping[str, Failure]) -> Process:
    """Returns the part of an MPI launch whose log has a real error, or else its leader."""
    parts = plan.worker_of(part).ranks
    told = (p for p in parts if (log := failures[p.name]).errors and not log.last_lines)
    return next(told, parts[0])


def _evidence(seen: Observation, failure: Failure) -> str:
    if failure.cause:
        return str(failure)
    advice = _UNKNOWN
    # An engine ends itself with SIGKILL too, but not without a word.
    if seen.exit_status and seen.exit_status < 0 and not failure.errors:
        how, remedy = explain_signal(-seen.exit_status)
        advice = f"It {how}.\n{remedy}"
    elif seen.exit_status is None and seen.state == "exited" and not failure.errors:
        advice = _VANISHED
    return f"{str(failure) or 'Its log is empty.'}\n{advice}"


def _cause_in(failure: Failure) -> str:
    return failure.cause.text if failure.cause else ""


def _place(process: Process) -> str:
    return f"{process.name} on {process.host}"


def _gather(record: DeploymentRecord, fleet: Fleet, earlier: Seen) -> tuple[Seen, Logs]:
    """Looks again, as the first death to be noticed is not always the first to happen."""
    plan, seen, logs = record.plan, dict(earlier), {}
    secrets = secrets_of(plan)

    def gather(node: Node) -> None:
        seen.update({k: v for k, v in observe(record, node).items() if v.state == "exited"})
        for process in plan.on_host[node.host]:
            with contextlib.suppress(RunError):
                log = _both_ends(node, process_id(record, process))
                logs[process.name] = mask(log, secrets).decode(errors="replace")

    fleet.each(gather, {p.host for p in plan.processes if seen[p.name].state != "unreachable"})
    return seen, logs


def _both_ends(node: Node, process: str) -> bytes:
    """Lines that would be cut are dropped, since half a secret could not be masked."""
    tail = node.read_log(process, -TAIL_BYTES, TAIL_BYTES)
    if not (skipped := tail.end - len(tail.data)):
        return tail.data
    head = node.read_log(process, 0, min(HEAD_BYTES, skipped)).data
    return b"\n".join([head.rpartition(b"\n")[0], tail.data.partition(b"\n")[2]])
