"""HTTP requests that ask running servers about themselves, such as health checks.

Each request goes through the agent on the server's own host, since the machine that runs orch often
cannot reach a compute node's ports.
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

HEALTH_SECONDS = 25  # SGLang's health check may itself take 20 seconds.
FLUSH_SECONDS = 30
FLUSH_ATTEMPTS = 25

# The errors that come of a reply that never arrived, or that is not of the expected shape.
UNREADABLE = (HttpError, ValueError, LookupError, TypeError, AttributeError)

_NO_REPORT = Disagreement(
    "note", "did not report its settings, so they were not compared with the plan", ""
)


class Problem(NamedTuple):
    """Why a server failed a check: a code for programs, and a phrase for the user."""

    code: Literal[
        "not-listening", "no-answer", "bad-status", "not-routing", "bad-answer", "no-transfer"
    ]
    text: str


NOT_LISTENING = Problem("not-listening", "not listening")


class Probes:
    """Makes HTTP requests to the running servers of one plan."""

    def __init__(self, plan: Plan, fleet: Fleet) -> None:
        self.plan = plan
        self._fleet = fleet
        self.frontend = frontend_of(plan)
        self.engine = self.frontend.engine
        # Workers behind a front end that discovers them, as Dynamo's does, lack the engine's API.
        self.can_reach_engines = not self.frontend.discovers_workers
        self.workers = {worker.leader.name: worker for worker in plan.workers}

    def check(self, process: Process, timeout: float = HEALTH_SECONDS) -> Problem | None:
        """Run the process's health check. Return what is wrong, or None if the process is ready."""
        probe = process.probe
        assert probe
        target = self.plan.by_name[probe.asks]
        if probe.kind == "tcp":
            is_listening = self._fleet[target.host].can_connect(target.address, target.port)
            return None if is_listening else NOT_LISTENING
        try:
            reply = self.ask(target, probe.path, timeout)
        except HttpError as error:
            is_slow = "timed out" in str(error)
            return Problem("no-answer", f"no answer in {timeout:g} s") if is_slow else NOT_LISTENING
        if probe.kind == "routing":
            return self._routing_problem(reply)
        if reply.status == 200 or (probe.or_text and probe.or_text in reply.text):
            return None
        return Problem("bad-status", f"HTTP {reply.status}")

    def lists_dead_workers(self, router: Process) -> bool:
        """Return whether the router still lists more workers than the plan has."""
        assert router.probe
        try:
            return self.frontend.lists_dead_workers(self.plan, self.page(router, router.probe.path))
        except UNREADABLE:
            return False

    def flush_caches(self) -> bool:
        """Ask every worker to empty its prefix cache, and return whether all of them did."""
        return self.can_reach_engines and all(for_each(self._flush_cache, self.workers).values())

    def reported_version(self) -> str:
        """Return the engine's version as the first worker reports it, or "unknown"."""
        return str(self.report(self.plan.ranks[0]).get("version", "unknown"))

    def disagreements(self) -> list[Diagnostic]:
        """Return a diagnostic for each setting that a worker reports otherwise than planned."""
        if not self._report_paths:
            return []
        reports = for_each(lambda name: self.report(self.workers[name].leader), self.workers)
        diagnostics = []
        for name, worker in self.workers.items():
            report = reports[name]
            differences = (
                self.engine.disagreements(worker.group, report) if report else [_NO_REPORT]
            )
            for level, what, remedy in differences:
                message = f"{name} on {worker.leader.host} {mask_message(self.plan, what)}"
                diagnostics.append(Diagnostic(level, "differs-from-plan", message, remedy))
        return diagnostics

    def report(self, leader: Process) -> dict[str, Any]:
        """Return the settings that a worker's first process reports, or {} if it reports none."""
        pages = {path: self.page(leader, path) for path in self._report_paths}
        try:
            return self.engine.read_report({path: text for path, text in pages.items() if text})
        except UNREADABLE:
            return {}

    def page(self, process: Process, path: str) -> str:
        """GET a path from a server, and return the text, or "" unless the status is 200."""
        try:
            reply = self.ask(process, path, HEALTH_SECONDS)
        except HttpError:
            return ""
        return reply.text if reply.status == 200 else ""

    def ask(
        self, process: Process, path: str, timeout: float, body: Any = None, verb: str = ""
    ) -> Reply:
        """Make an HTTP request to a server with the plan's API key. Mask secrets in an error reply.

        Without a `verb`, the request is a POST of `body` as JSON, or a GET if `body` is None.
        """
        node = self._fleet[process.host]
        reply = node.http(process.url + path, timeout, self.plan.api_key, body, verb)
        if reply.status == 200:
            return reply
        return Reply(reply.status, mask(reply.text, secrets_of(self.plan)))

    @property
    def _report_paths(self) -> tuple[str, ...]:
        return self.engine.report_paths if self.can_reach_engines else ()

    def _routing_problem(self, reply: Reply) -> Problem | None:
        try:
            missing = self.frontend.missing_workers(self.plan, *reply)
        except UNREADABLE:
            return NOT_LISTENING
        return Problem("not-routing", f"not routing to {', '.join(missing)}") if missing else None

    def _flush_cache(self, worker: str) -> bool:
        path = self.engine.flush_path
        if not path:
            return False
        with contextlib.suppress(HttpError):
            # A worker refuses for as long as it holds requests of the previous measurement.
            for _ in range(FLUSH_ATTEMPTS):
                status = self.ask(self.workers[worker].leader, path, FLUSH_SECONDS, {}).status
                if status in (200, 404):
                    return status == 200
                time.sleep(0.2)
        return False
