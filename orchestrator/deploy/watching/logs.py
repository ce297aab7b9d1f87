"""Reads processes' logs from their nodes."""

import time
from collections.abc import Iterator, Sequence

from orchestrator.deploy.fleet import Fleet
from orchestrator.deploy.fleet.launches import process_id
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.progress.tasks import attempt_each
from orchestrator.spec.diagnostics import Diagnostic, InputError, RunError, suggest
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.secrets import mask, secrets_of

FOLLOW_SECONDS = 0.5
READ_BYTES = 1 << 22


def select_processes(plan: Plan, wanted: str | None) -> list[Process]:
    """Picks the process with that name, those with that role, or else all."""
    if chosen := [p for p in plan.processes if wanted in (None, p.name, p.role)]:
        return chosen
    names = [process.name for process in plan.processes]
    remedy = suggest(str(wanted), names) or "`orch status` lists them."
    raise InputError.of("no-such-process", f'{plan.name} has no process "{wanted}"', remedy)


def read_logs(
    record: DeploymentRecord, fleet: Fleet, processes: Sequence[Process], lines: int, follow: bool
) -> Iterator[tuple[str, str]]:
    """Gives the last lines of each log, with the process's name. With `follow` it goes on."""
    by_name = {process.name: process for process in processes}
    offsets = dict.fromkeys(by_name, -min(READ_BYTES, lines * 4096 + 1))
    secrets = secrets_of(record.plan)
    unfinished = dict.fromkeys(by_name, b"")

    def read(name: str) -> list[bytes]:
        process, is_first = by_name[name], offsets[name] < 0
        node, key = fleet[process.host], process_id(record, process)
        data, offsets[name], _ = node.read_log(key, offsets[name], READ_BYTES)
        found = (unfinished[name] + data).splitlines(keepends=True)
        is_cut = follow and found and not found[-1].endswith((b"\n", b"\r"))
        unfinished[name] = found.pop() if is_cut else b""
        return found[max(len(found) - lines, 0) :] if is_first else found

    while True:
        failures: list[Diagnostic] = []
        for name, found in attempt_each(read, by_name).items():
            if isinstance(found, RunError):
                failures += found.diagnostics
            else:
                texts = (mask(line, secrets).decode(errors="replace") for line in found)
                yield from ((name, text.rstrip("\r\n")) for text in texts)
        if failures:
            raise RunError(*dict.fromkeys(failures))
        if not follow:
            return
        time.sleep(FOLLOW_SECONDS)
