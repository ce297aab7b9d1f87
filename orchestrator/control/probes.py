"""Questions put to running servers over HTTP. Each answer is "" or what is wrong."""

from typing import Any

import requests

from orchestrator.engines import engine_for
from orchestrator.plan import Plan, Process

HEALTH_SECONDS = 25  # SGLang allows its own probe 20
REQUEST_SECONDS = 600  # the first request may compile kernels

NOT_LISTENING = "not listening"


class Probes:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._engine = engine_for(plan.engine, plan.engine_version)

    def health(self, process: Process, timeout: float = HEALTH_SECONDS) -> str:
        try:
            status = _request("GET", process.url + self._engine.health_path, timeout).status_code
        except requests.ConnectionError:
            return NOT_LISTENING
        except requests.RequestException:
            return f"no answer in {timeout:g} s"
        return "" if status == 200 else f"HTTP {status}"

    def routing(self, timeout: float = HEALTH_SECONDS) -> str:
        """Whether the router lists every planned worker as healthy."""
        try:
            response = _request("GET", self._plan.url + self._engine.router_workers_path, timeout)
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
            response = _request("POST", url, REQUEST_SECONDS, json=body | options)
            if response.status_code != 200:
                return f"HTTP {response.status_code}: {response.text[:500]}"
            return "" if response.json()["usage"]["completion_tokens"] else "it produced no token"
        except (requests.RequestException, LookupError, TypeError) as error:
            return f"no usable answer: {error}"


def _request(method: str, url: str, timeout: float, **options: Any) -> requests.Response:
    with requests.Session() as session:
        session.trust_env = False  # a site's http_proxy does not reach its own nodes
        return session.request(method, url, timeout=(min(timeout, 5), timeout), **options)
