"""Kills the controller or a server at random moments of `orch run`, and looks for what is lost.

usage: .venv/bin/python scripts/benchmarks/soak.py [--kills 200] [--seed 0]

The engines are simulated. The hosts are loopback addresses of a real sshd, and the router is real.
It exits 1 on any orphan, lost result or death that goes unnamed.
"""

import argparse
import contextlib
import importlib
import json
import random
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

TOPOLOGY = ("dsr1-fp4-disagg-tp8", "--sim")
SWEEP = ("--conc", "2,4,8", "--isl", "32", "--osl", "50", "--no-canary")
VICTIMS = ("controller", "controller", "controller", "prefill-0", "decode-0", "router")
READY_ROUNDS = 10
RUN_SECONDS = 120

sys.path.insert(0, str(Path(__file__).parents[2]))
support: Any = [importlib.import_module(f"tests.support.{n}") for n in ("cli", "sshd", "system")]
Orch, Sshd, eventually = support[0].Orch, support[1].Sshd, support[2].eventually


def kill_server(orch: Any, name: str) -> bool:
    for record in orch.folder.glob(f"nodes/*/*/{name}/record.json"):
        with contextlib.suppress(OSError, psutil.Error):
            server = psutil.Process(json.loads(record.read_text())["main"][0])
            if server.environ().get("TEST_FOLDER") == str(orch.folder):
                server.kill()
                return True
    return False


def one_kill(orch: Any, out: Path, victim: str, moment: float) -> tuple[bool, float | None, int]:
    """Kill one process. Return if it hit, how long orch took to say so, and the results lost."""
    run = orch.start("run", *TOPOLOGY, *SWEEP, "--out", out)
    lines: list[tuple[float, str]] = []
    reader = threading.Thread(target=lambda: lines.extend((time.time(), x) for x in run.stderr))
    reader.start()
    time.sleep(moment)
    finished = {path: path.read_bytes() for path in out.glob("points/*.json")}
    has_hit = run.poll() is None and (victim == "controller" or kill_server(orch, victim))
    killed_at = time.time()
    if has_hit and victim == "controller":
        run.kill()
    run.wait(RUN_SECONDS)
    reader.join()
    if victim == "controller":
        orch("down")
    said = "".join(line for _, line in lines)
    assert "\nTraceback" not in said, said
    stored = {json.loads(path.read_text())["max_concurrency"] for path in out.glob("points/*.json")}
    announced = set(map(int, re.findall(r"concurrency (\d+): [\d.]+ output", said)))
    lost = len(announced - stored) + sum(p.read_bytes() != data for p, data in finished.items())
    named = (at for at, line in lines if re.search(rf"{victim} on \S+ (exited|was killed)", line))
    seconds = next((at - killed_at for at in named), None)
    # Once the teardown has begun, a server is meant to die, so killing it then is no hit.
    was_stopping = any(at < killed_at for at, line in lines if re.search("taking .* down", line))
    if victim != "controller" and was_stopping and not seconds:
        return False, None, lost
    assert victim == "controller" or not has_hit or seconds, f"{victim} went unnamed:\n{said}"
    return has_hit, seconds, lost


def ready_lag(orch: Any) -> float:
    """Return the seconds from the end of the last worker's warm-up until `orch up` exits."""
    (pause := orch.folder / "warm-up").touch()
    up = orch.start("up", *TOPOLOGY, "--set", f"decode.env.ORCH_SIM_PAUSES={orch.folder}")
    while "prefill-0 on" not in (line := up.stderr.readline()) or "healthy" not in line:
        assert line
    pause.unlink()
    start = time.monotonic()
    assert up.wait(RUN_SECONDS) == 0
    lag = time.monotonic() - start
    orch("down")
    return lag


def spread(seconds: list[float]) -> str:
    return (
        f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s of {len(seconds)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    chance, hits, detections, orphans, lost = random.Random(given.seed), Counter[str](), [], 0, 0
    with tempfile.TemporaryDirectory() as name, Sshd(Path(name, "sshd"), 2) as sshd:
        orch = Orch(Path(name))
        as_real = {"ORCH_SIM_LOAD_SECONDS": 1, "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": None}
        orch.write_cluster(**sshd.cluster, env=as_real)
        try:
            lags = [ready_lag(orch) for _ in range(READY_ROUNDS)]
            print(f"From the last worker being ready to `up` returning: {spread(lags)}", flush=True)
            start = time.monotonic()
            orch("run", *TOPOLOGY, *SWEEP)
            duration = time.monotonic() - start
            for number in range(given.kills * 5):  # some moments find no such process
                victim, moment = chance.choice(VICTIMS), chance.uniform(0, duration)
                has_hit, seconds, missing = one_kill(orch, Path(name, str(number)), victim, moment)
                hits[victim] += has_hit
                detections += [seconds] if seconds else []
                lost += missing
                orphans += len(orch.processes()) + len(list(orch.home.glob("deployments/*.json")))
                orch.clean_up()
                if hits.total() == given.kills:
                    break
        finally:
            orch.clean_up()
    print(f"{hits.total()} kills in runs of {duration:.1f} s: {dict(hits)}")
    print(f"From a server's death to its being named: {spread(detections)}")
    print(f"Orphans: {orphans}. Lost results: {lost}")
    sys.exit(bool(orphans or lost))


if __name__ == "__main__":
    main()
