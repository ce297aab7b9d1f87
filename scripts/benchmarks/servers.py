"""refserver, whose timing is known, alone or behind a real router. All of it is on loopback."""

import contextlib
import csv
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

START_SECONDS = 60
# The module that launches each, and its flag for prefill and decode.
ROUTERS = {
    "sglang-router": ("sglang_router.launch_router", "--pd-disaggregation"),
    "vllm-router": ("vllm_router.launch_router", "--vllm-pd-disaggregation"),
}
SERVER_CORES, CLIENT_CORES = (cores := sorted(os.sched_getaffinity(0)))[:1], cores[1:]


@dataclass(frozen=True)
class Load:
    streams: int
    requests: int
    osl: int
    isl: int = 128
    ttft_ms: int = 200
    itl_ms: int = 20


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def true_ttft_ms(self, count: int) -> float:
        """Return the mean TTFT of the last `count` streams, from the server's own log."""
        requests.get(f"{self.url}/stats", timeout=10)  # which writes the log out
        with self.log.open() as file:
            rows = list(csv.DictReader(file))[-count:]
        if len(rows) < count:
            raise RuntimeError(f"only {len(rows)} of {count} requests finished")
        return statistics.fmean(int(row["first_ns"]) - int(row["request_ns"]) for row in rows) / 1e6


def start(command: Sequence[object], cores: list[int], **options: Any) -> subprocess.Popen[str]:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, command)]
    return subprocess.Popen(pinned, text=True, **options)


@contextlib.contextmanager
def built_refserver() -> Iterator[Path]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "refserver"), Path(__file__).with_name("refserver.c")
        subprocess.run(["cc", "-O2", "-o", program, source], check=True)
        yield program


@contextlib.contextmanager
def refserver(program: Path, load: Load) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        pace = ["--ttft-ms", load.ttft_ms, "--itl-ms", load.itl_ms, "--log", log.name]
        with _running([program, "--port", 0, *pace], stdout=subprocess.PIPE) as process:
            assert process.stdout
            yield Server(f"http://127.0.0.1:{process.stdout.readline().split()[1]}", Path(log.name))


@contextlib.contextmanager
def router(name: str, program: Path, decode: Server) -> Iterator[str]:
    """Start a real router and yield its URL. Prefill answers at once, so `decode` sets the pace."""
    (module, disaggregation), port = ROUTERS[name], _free_port()
    with refserver(program, Load(0, 0, 0, ttft_ms=0, itl_ms=0)) as prefill:
        command = [
            *(sys.executable, "-m", module, disaggregation, "--log-level", "error"),
            *("--prefill", prefill.url, "--decode", decode.url, "--policy", "random"),
            *("--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port()),
        ]
        with _running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            _wait_until_serving(url := f"http://127.0.0.1:{port}")
            yield url


@contextlib.contextmanager
def _running(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with start(command, SERVER_CORES, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_until_serving(url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            if requests.get(f"{url}/readiness", timeout=5).ok:
                return
        time.sleep(0.2)
    raise RuntimeError(f"the router at {url} did not become ready")
