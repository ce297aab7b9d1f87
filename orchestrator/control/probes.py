"""Questions put to running servers over HTTP. Each answer is "" or what is wrong."""

import time
from typing import Any

import requests

from orchestrator.bench import plain_http
from orchestrator.engines import engine_for
from orchestrator.plan import Plan, Process

HEALTH_SECONDS = 25  # SGLang allows its own probe 20
REQUEST_SECONDS = 600  # the first request may compile kernels
FLUSH_ATTEMPTS = 25

NOT_LISTENING = "not listening"


class Probes:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._engine = engine_for(plan.engine, plan.engine_version)

    def health(self, process: Process, timeout: float = HEALTH_SECONDS) -> str:
        try:
            status = self._request(
                "GET", process.url + self._engine.health_path, timeout
            ).status_code
        except requests.ConnectionError:
            return NOT_LISTENING
        except requests.RequestException:
            return f"no answer in {timeout:g} s"
        return "" if status == 200 else f"HTTP {status}"

    def routing(self, timeout: float = HEALTH_SECONDS) -> str:
        """Whether the router lists every planned worker as healthy."""
        try:
            response = self._request(
                "GET", self._plan.url + self._engine.router_workers_path, timeout
            )
            listed = self._engine.healthy_at_router(response.json())
        except (requests.RequestException, LookupError, TypeError):
            return NOT_LISTENING
        missing = [p.name for p in self._plan.ranks if p.rank == 0 and p.url not in listed]
        return f"not routing to {', '.join(missing)}" if missing else ""

    def completion(self) -> str:
        """Health checks fake the KV transfer. Only a request through the router makes one."""
        body = {"model": self._plan.served_as, "prompt": "The capital of France is"}
        options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
        try:
            url = f"{self._plan.url}/v1/completions"
            response = self._request("POST", url, REQUEST_SECONDS, json=body | options)
            if response.status_code != 200:
                return f"HTTP {response.status_code}: {response.text[:500]}"
            return "" if response.json()["usage"]["completion_tokens"] else "it produced no token"
        except (requests.RequestException, LookupError, TypeError) as error:
            return f"no usable answer: {error}"

    def flush(self, leader: Process) -> str:
        """A worker refuses while it still holds the last point's requests."""
        problem = ""
        for _ in range(FLUSH_ATTEMPTS):
            try:
                status = self._request("POST", leader.url + self._engine.flush_path, 30).status_code
            except requests.RequestException as error:
                return str(error)
            if status == 200:
                return ""
            problem = f"HTTP {status}"
            time.sleep(0.2)
        return problem

    def reported_version(self) -> str:
        try:
            url = self._plan.ranks[0].url + self._engine.info_path
            return str(self._request("GET", url, HEALTH_SECONDS).json()["version"])
        except (requests.RequestException, LookupError, TypeError):
            return "unknown"

    def _request(self, method: str, url: str, timeout: float, **options: Any) -> requests.Response:
        return plain_http.request(method, url, timeout, self._plan.api_key, **options)
