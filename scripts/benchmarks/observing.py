"""What observing costs: CPU on a node with 8 ranks, and the controller's memory over a day.

It needs a deployment of SGLang on this machine that has served some requests:

    orch up smollm2-cpu-disagg --cluster .venv-sglang/cluster.yaml && orch sweep
"""

import http.server
import multiprocessing
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil
import requests

from orchestrator import api
from orchestrator.deploy.fleet import connect
from orchestrator.deploy.telemetry.sampler import LEAST_REST, USUAL_SECONDS, pause_after
from orchestrator.deploy.telemetry.sources import COUNTER_SECONDS, POWER_SECONDS, READER
from orchestrator.node.agent.sensors import Sensors
from orchestrator.results.bottleneck.analysis import analyse_series
from orchestrator.results.bottleneck.summary import Window
from orchestrator.results.store.series import SeriesFolder
from orchestrator.spec.schema.cluster import Cluster

RANKS, ROUNDS = 8, 200
GPU_FILES = (
    "hwmon/hwmon0/power1_input", "hwmon/hwmon0/freq1_input", "hwmon/hwmon0/temp2_input",
    "gpu_busy_percent", "mem_info_vram_used", "ras/umc_err_count",
)  # fmt: skip
NIC_FILES = ("counters/port_xmit_data", "counters/port_rcv_data", "hw_counters/roce_adp_retrans")


def cpu_seconds(process: psutil.Process, action: Callable[[], object]) -> float:
    before = sum(process.cpu_times()[:2])
    for _ in range(ROUNDS):
        action()
    return (sum(process.cpu_times()[:2]) - before) / ROUNDS


def made_up_sensors(root: Path) -> Sensors:
    for n in range(RANKS):
        for name in (
            *(f"gpu{n}/{x}" for x in GPU_FILES),
            *(f"nic{n}/ports/1/{x}" for x in NIC_FILES),
        ):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("1000\n")
        (root / f"gpu{n}/gpu_metrics").write_bytes(struct.pack("<HBB", 3872, 1, 8) + bytes(3868))
    return Sensors([f"gpu{n}" for n in range(RANKS)], root, root)


def on_a_node(root: Path) -> str:
    """Print the CPU that each part of sampling uses, and return a metrics page of 8 ranks."""
    deployment = api.attach()
    url = f"{deployment.plan.ranks[-1].url}/metrics"
    engine = psutil.Process(deployment.status().processes[-2].pid)
    page = requests.get(url, timeout=30).text
    page = "".join(page.replace("tp_rank=", f'dp_rank="{n}",tp_rank=') for n in range(RANKS))
    answer = RANKS * cpu_seconds(engine, lambda: requests.get(url, timeout=30))
    pause = pause_after(3600, LEAST_REST * answer)
    print(f"8 times SGLang's answer is {1000 * answer:.0f} ms, so it is asked every {pause:.0f} s")
    costs = {"the engine's answers": answer / pause}

    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{page}".encode())

    server = http.server.HTTPServer(("127.0.0.1", 0), Page)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with connect(Cluster(transport="local", work_dir=str(root)), ["localhost"]) as fleet:
        (node := fleet["localhost"]).call("facts")
        (agent,) = psutil.Process().children()
        at = f"http://127.0.0.1:{server.server_port}/"
        scrape = cpu_seconds(
            agent, lambda: node.call("scrape", url=at, seconds=9, pattern=READER.pattern)
        )
        asked = cpu_seconds(agent, lambda: node.call("sensors"))
    sensors, nics, own = made_up_sensors(root), [f"nic{n}" for n in range(RANKS)], psutil.Process()
    quick = cpu_seconds(own, sensors.read)
    full = cpu_seconds(own, lambda: sensors.counters(nics))
    costs["the agent's scrape"] = scrape / pause
    costs["the agent's sensors"] = (asked + quick) / POWER_SECONDS + (
        asked + full
    ) / COUNTER_SECONDS
    for part, share in (*costs.items(), ("in all", sum(costs.values()))):
        print(f"{share:7.2%} of a core: {part}")
    return page


def over_a_point(folder: Path, page: str, hours: int) -> None:
    series, ranks, before = (
        SeriesFolder(folder),
        READER.read(page),
        psutil.Process().memory_info().rss,
    )
    for second in range(hours * 3600):
        who = {"time": second, "process": "server-0", "role": "server"}
        series.append(
            "gpus", (who | {"host": "a", "gpu": n, "power_w": 700.5} for n in range(RANKS))
        )
        if not second % USUAL_SECONDS:
            series.append("servers", (who | {"rank": n} | row for n, row in ranks.items()))
    counts = dict.fromkeys(
        ("isl", "osl", "max_concurrency", "num_prompts", "repeat", "completed"), 1
    )
    keys = {
        "simulated": True,
        "verdict": "valid",
        "reasons": [],
        "notes": [],
        "gpus": {"server": RANKS},
    }
    began = time.monotonic()
    analyse_series(msgspec.convert(counts | keys, api.Point), None, series, Window(0, second), [])
    grown = (psutil.Process().memory_info().rss - before) / 2**20
    size = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
    seconds = time.monotonic() - began
    print(
        f"{hours} h: {grown:.1f} MiB more memory, {size:.0f} MiB of files, read in {seconds:.1f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        metrics = on_a_node(Path(scratch))
        for length in (1, 24):
            run = multiprocessing.Process(
                target=over_a_point, args=(Path(scratch, f"{length}h"), metrics, length)
            )
            run.start()
            run.join()
