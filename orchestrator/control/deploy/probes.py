"""Questions put to running servers. Each answer is "" or what is wrong.

They go through the agent on the server's own node, since a controller often cannot reach a
compute node's ports.
"""

import json
import time
from typing import Any

from orchestrator.bench.plain_http import HttpError, Reply
from orchestrator.control.fleet import Fleet, in_parallel
from orchestrator.diagnostics import Diagnostic
from orchestrator.engines import engine_for
from orchestrator.engines.base import Disagreement
from orchestrator.plan import Plan, Process
from orchestrator.plan.secrets import mask, secrets_of

HEALTH_SECONDS = 25  # SGLang allows its own probe 20
REQUEST_SECONDS = 600  # the first request may compile kernels
FLUSH_ATTEMPTS = 25

NOT_LISTENING = "not listening"
_NO_REPORT = Disagreement(
    "note", "did not describe itself, so it was not compared with the plan", ""
)


class Probes:
    def __init__(self, plan: Plan, fleet: Fleet) -> None:
        self._plan, self._fleet = plan, fleet
        self._secrets = secrets_of(plan)
        self._engine = engine_for(plan.engine, plan.engine_version)

    def health(self, process: Process, timeout: float = HEALTH_SECONDS) -> str:
        try:
            status = self._ask(process, self._engine.health_path, timeout).status
        except HttpError as error:
            return f"no answer in {timeout:g} s" if "timed out" in str(error) else NOT_LISTENING
        return "" if status == 200 else f"HTTP {status}"

    def routing(self, timeout: float = HEALTH_SECONDS) -> str:
        """Whether the router lists every planned worker as healthy."""
        try:
            reply = self._ask(self._plan.entry, self._engine.router_workers_path, timeout)
            listed = self._engine.healthy_at_router(json.loads(reply.text))
        except (HttpError, ValueError, LookupError, TypeError):
            return NOT_LISTENING
        missing = [p.name for p in self._plan.ranks if p.rank == 0 and p.url not in listed]
        return f"not routing to {', '.join(missing)}" if missing else ""

    def completion(self) -> str:
        """Health checks fake the KV transfer. Only a request through the router makes one."""
        body = {"model": self._plan.served_as, "prompt": "The capital of France is"}
        options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
        try:
            reply = self._ask(self._plan.entry, "/v1/completions", REQUEST_SECONDS, body | options)
            if reply.status != 200:
                return f"HTTP {reply.status}: {reply.text[:500]}"
            return (
                ""
                if json.loads(reply.text)["usage"]["completion_tokens"]
                else "it produced no token"
            )
        except (HttpError, ValueError, LookupError, TypeError) as error:
            return f"no usable answer: {error}"

    def flush(self, leader: Process) -> str:
        """A worker refuses while it still holds the last point's requests."""
        for _ in range(FLUSH_ATTEMPTS):
            try:
                if (status := self._ask(leader, self._engine.flush_path, 30, {}).status) == 200:
                    return ""
            except HttpError as error:
                return str(error)
            time.sleep(0.2)
        return f"HTTP {status}"

    def reported_version(self) -> str:
        return str(self._report(self._plan.ranks[0]).get("version", "unknown"))

    def disagreements(self) -> list[Diagnostic]:
        """Where what the workers say of themselves differs from the plan."""
        workers = {worker.leader.name: worker for worker in self._plan.workers}
        reports = in_parallel(lambda name: self._report(workers[name].leader), workers)
        return [
            Diagnostic(level, "differs-from-plan", f"{name} on {worker.leader.host} {what}", remedy)
            for name, worker in workers.items()
            if isinstance(report := reports[name], dict)
            for level, what, remedy in (
                self._engine.disagreements(worker.group, report) if report else [_NO_REPORT]
            )
        ]

    def _report(self, leader: Process) -> dict[str, Any]:
        try:
            reply = self._ask(leader, self._engine.info_path, HEALTH_SECONDS)
            return dict(json.loads(reply.text)) if reply.status == 200 else {}
        except (HttpError, ValueError, TypeError):
            return {}

    def _ask(self, process: Process, path: str, timeout: float, body: Any = None) -> Reply:
        reply = self._fleet[process.host].http(
            process.url + path, timeout, self._plan.api_key, body
        )
        return (
            reply if reply.status == 200 else Reply(reply.status, mask(reply.text, self._secrets))
        )
