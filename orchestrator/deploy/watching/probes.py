"""Questions put to running servers.

They go through the agent on the server's own node, since a controller often cannot reach a
compute node's ports.
"""

import contextlib
import time
from typing import Any, Literal, NamedTuple

from orchestrator.adapters.engines.base import Disagreement
from orchestrator.adapters.frontends import frontend_of
from orchestrator.deploy.fleet import Fleet
from orchestrator.deploy.fleet.http import HttpError, Reply
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.secrets import mask, mask_message, secrets_of

HEALTH_SECONDS = 25  # SGLang allows its own probe 20
FLUSH_ATTEMPTS = 25

# What may be raised for an answer that never came, or that is not of the expected shape.
UNREADABLE = (HttpError, ValueError, LookupError, TypeError, AttributeError)

_NO_REPORT = Disagreement("note", "did not describe itself, to be compared with the plan", "")


class Problem(NamedTuple):
    code: Literal[
        "not-listening", "no-answer", "bad-status", "not-routing", "bad-answer", "no-transfer"
    ]
    text: str


NOT_LISTENING = Problem("not-listening", "not listening")


class Probes:
    def __init__(self, plan: Plan, fleet: Fleet) -> None:
        self.plan, self._fleet = plan, fleet
        self.frontend = frontend_of(plan)
        self.engine = self.frontend.engine
        self.reach_engine = not self.frontend.discovers_workers  # They can use the engine's API.
        self.workers = {worker.leader.name: worker for worker in plan.workers}

    def check(self, process: Process, timeout: float = HEALTH_SECONDS) -> Problem | None:
        """Makes the process's own probe. Gives None if that shows it to be ready."""
        assert process.probe
        probe, asked = process.probe, self.plan.by_name[process.probe.asks]
        if probe.kind == "tcp":
            return (
                None
                if self._fleet[asked.host].connects(asked.address, asked.port)
                else NOT_LISTENING
            )
        try:
            reply = self.ask(asked, probe.path, timeout)
        except HttpError as error:
            is_slow = "timed out" in str(error)
            return Problem("no-answer", f"no answer in {timeout:g} s") if is_slow else NOT_LISTENING
        if probe.kind == "routing":
            return self._routing_problem(reply)
        if reply.status == 200 or (probe.or_text and probe.or_text in reply.text):
            return None
        return Problem("bad-status", f"HTTP {reply.status}")

    def _routing_problem(self, reply: Reply) -> Problem | None:
        try:
            missing = self.frontend.missing_workers(self.plan, *reply)
        except UNREADABLE:
            return NOT_LISTENING
        return Problem("not-routing", f"not routing to {', '.join(missing)}") if missing else None

    def lists_too_many(self, router: Process) -> bool:
        assert router.probe
        with contextlib.suppress(*UNREADABLE):
            return self.frontend.lists_dead_workers(self.plan, self.page(router, router.probe.path))
        return False

    def flush_caches(self) -> bool:
        """Gives whether every worker has emptied its prefix cache."""
        return self.reach_engine and all(for_each(self._flush, self.workers).values())

    def _flush(self, worker: str) -> bool:
        leader, path = self.workers[worker].leader, self.engine.flush_path
        with contextlib.suppress(HttpError):
            # A worker refuses while it still holds the last point's requests.
            for _ in range(FLUSH_ATTEMPTS if path else 0):
                if (status := self.ask(leader, str(path), 30, {}).status) in (200, 404):
                    return status == 200
                time.sleep(0.2)
        return False

    def reported_version(self) -> str:
        return str(self.report(self.plan.ranks[0]).get("version", "unknown"))

    def disagreements(self) -> list[Diagnostic]:
        """Finds where what the workers say of themselves differs from the plan."""
        if not self._report_paths:
            return []
        reports = for_each(lambda name: self.report(self.workers[name].leader), self.workers)
        return [
            Diagnostic(
                level,
                "differs-from-plan",
                f"{name} on {worker.leader.host} {mask_message(self.plan, what)}",
                remedy,
            )
            for name, worker in self.workers.items()
            for level, what, remedy in (
                self.engine.disagreements(worker.group, reports[name])
                if reports[name]
                else [_NO_REPORT]
            )
        ]

    @property
    def _report_paths(self) -> tuple[str, ...]:
        return self.engine.report_paths if self.reach_engine else ()

    def report(self, leader: Process) -> dict[str, Any]:
        texts = {path: self.page(leader, path) for path in self._report_paths}
        try:
            return self.engine.read_report({path: text for path, text in texts.items() if text})
        except UNREADABLE:
            return {}

    def page(self, process: Process, path: str) -> str:
        """The text at that path, or nothing if the process does not serve it."""
        with contextlib.suppress(HttpError):
            if (reply := self.ask(process, path, HEALTH_SECONDS)).status == 200:
                return reply.text
        return ""

    def ask(
        self, process: Process, path: str, timeout: float, body: Any = None, verb: str = ""
    ) -> Reply:
        reply = self._fleet[process.host].http(
            process.url + path, timeout, self.plan.api_key, body, verb
        )
        if reply.status == 200:
            return reply
        return Reply(reply.status, mask(reply.text, secrets_of(self.plan)))
