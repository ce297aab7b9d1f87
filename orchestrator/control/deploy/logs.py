"""Reads processes' logs from their nodes."""

import time
from collections.abc import Iterator, Sequence

from orchestrator.control.deploy.launches import process_id
from orchestrator.control.fleet import Fleet, in_parallel
from orchestrator.diagnostics import Diagnostic, InputError, RunError, suggest
from orchestrator.plan import Plan, Process
from orchestrator.plan.secrets import mask, secrets_of
from orchestrator.store.deployments import Deployment

FOLLOW_SECONDS = 0.5
READ_BYTES = 1 << 22


def select_processes(plan: Plan, wanted: str | None) -> list[Process]:
    """By name, by role, or all."""
    if chosen := [p for p in plan.processes if wanted in (None, p.name, p.role)]:
        return chosen
    names = [process.name for process in plan.processes]
    remedy = suggest(str(wanted), names) or "`orch status` lists them."
    raise InputError.of("no-such-process", f'{plan.name} has no process "{wanted}"', remedy)


def read_logs(
    deployment: Deployment, fleet: Fleet, processes: Sequence[Process], lines: int, follow: bool
) -> Iterator[tuple[str, str]]:
    """Each process's name with each of its last `lines` lines and, with `follow`, its new ones."""
    by_name = {process.name: process for process in processes}
    offsets = dict.fromkeys(by_name, -min(READ_BYTES, lines * 4096 + 1))
    secrets = secrets_of(deployment.plan)
    unfinished = dict.fromkeys(by_name, b"")

    def read(name: str) -> list[bytes]:
        process, is_first = by_name[name], offsets[name] < 0
        data, offsets[name] = fleet[process.host].read(
            "log", offsets[name], READ_BYTES, process=process_id(deployment, process)
        )
        found = (unfinished[name] + data).splitlines(keepends=True)
        is_cut = follow and found and not found[-1].endswith((b"\n", b"\r"))
        unfinished[name] = found.pop() if is_cut else b""
        return found[max(len(found) - lines, 0) :] if is_first else found

    while True:
        failures: list[Diagnostic] = []
        for name, found in in_parallel(read, by_name).items():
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
