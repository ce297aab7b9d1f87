"""A profiler that invents a trace, in PyTorch's format."""

import gzip
import json
import secrets
from pathlib import Path

from aiohttp import web

_LAYERS, _USUAL_STEPS, _GAP_US = 4, 5, 2
_KERNELS_US = {"attention": 40, "gemm": 30, "moe": 120, "all_reduce": 20, "norm": 5}


class Profiler:
    def __init__(self, folder: str | None) -> None:
        """`folder` is the one that a flag names, for an engine that takes none in the request."""
        self._folder, self._is_due = folder, False

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/start_profile", self._start), web.post("/stop_profile", self._stop)]

    async def _start(self, request: web.Request) -> web.Response:
        body = await request.json() if request.can_read_body else {}
        self._folder, self._is_due = body.get("output_dir", self._folder), True
        if steps := body.get("num_steps") or body.get("max_iterations"):
            self._write(steps)
        return web.Response()

    async def _stop(self, request: web.Request) -> web.Response:
        self._write(_USUAL_STEPS)
        return web.Response()

    def _write(self, steps: int) -> None:
        if not (self._is_due and self._folder):
            return
        self._is_due, clock = False, 0
        events = [{"ph": "X", "cat": "simulated", "name": "orch's simulator", "ts": 0, "dur": 0}]
        for name, length in [*_KERNELS_US.items()] * _LAYERS * steps:
            kernel = {"ph": "X", "cat": "kernel", "name": f"simulated_{name}", "pid": 0, "tid": 0}
            events.append(kernel | {"ts": clock, "dur": length})
            clock += length + _GAP_US
        path = Path(self._folder, f"simulated-{secrets.token_hex(4)}.trace.json.gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
