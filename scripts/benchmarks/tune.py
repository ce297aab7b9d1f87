"""Sets `orch tune` against an exhaustive grid of layouts, on Dynamo's mockers.

The grid measures every count of prefill and decode workers. For each, it doubles the concurrency
until the SLO is missed or the throughput is flat, and then bisects. Run scripts/install-dynamo
first. Dynamo listens on every interface, so:

    unshare --net sh -c 'ip link set lo up && python scripts/benchmarks/tune.py OUT'
"""

import argparse
import itertools
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator import api

CLUSTER = Path(__file__).parents[2] / ".venv-dynamo" / "cluster.yaml"
GPUS = 6
FLAT, RESOLUTION = 1.03, 1.1


class Scenario(NamedTuple):
    prefill_speed: float
    decode_speed: float
    decode_flags: dict[str, int]
    slo: str


SCENARIOS = {
    "slow-prefill": Scenario(0.25, 0.25, {}, "ttft:600,tpot:40"),
    "few-slots": Scenario(0.25, 0.25, {"max-num-seqs": 7}, "ttft:800,tpot:40"),
    "balanced": Scenario(0.35, 0.25, {"max-num-seqs": 5}, "median_ttft:400,tpot:40"),
    "small-cache": Scenario(0.8, 0.4, {"num-gpu-blocks-override": 60}, "ttft:500"),
    "slow-decode": Scenario(1.5, 0.25, {"max-num-seqs": 3}, "mean_e2el:700"),
    "tight-tpot": Scenario(
        0.7, 0.4, {"num-gpu-blocks-override": 400}, "ttft:600,median_interactivity:32"
    ),
    "tight-tail": Scenario(0.25, 0.25, {"max-num-seqs": 5}, "p99_ttft:600,tpot:40"),
}


class Found(NamedTuple):
    throughput: float
    prefill: int
    decode: int
    concurrency: int

    def __str__(self) -> str:
        return f"{self.prefill}P{self.decode}D at {self.concurrency}: {self.throughput:.0f}"


def keywords(name: str, out: Path, **changes: object) -> dict[str, Any]:
    """Return the API's keywords for a scenario, with a loopback address for each worker."""
    scenario, number = SCENARIOS[name], list(SCENARIOS).index(name)
    ports = {"worker": 10_000 + 200 * number, "router": 9000 + number}
    hosts = [f"127.0.{number + 1}.{host + 1}" for host in range(GPUS)]
    site = json.loads(CLUSTER.read_text()) | {"hosts": hosts, "ports": ports}
    (out / name).mkdir(parents=True, exist_ok=True)
    (cluster := out / name / "site.json").write_text(json.dumps(site))
    settings = {
        "name": name,
        "packing": False,
        "prefill.flags": {"speedup-ratio": scenario.prefill_speed, "max-num-batched-tokens": 512},
        "decode.flags": {"speedup-ratio": scenario.decode_speed} | scenario.decode_flags,
        "sweep": {"isl": 512, "osl": 16, "warmups_per_stream": 1, "slo": scenario.slo},
    }
    return {"set": settings | changes, "cluster": cluster, "preflight": False}


def best_of_layout(name: str, out: Path, prefill: int, decode: int) -> Found:
    folder = out / name / "grid" / f"{prefill}P{decode}D"
    if not (done := folder / "done").exists():
        workers = {"prefill.workers": prefill, "decode.workers": decode}
        with api.up("smollm2-mocker", **keywords(name, out, **workers)) as deployment:

            def within_slo(concurrency: int) -> float:
                run = deployment.sweep(
                    concurrency=[concurrency], out=folder / str(concurrency), resume=True
                )
                best = api.rank(run)[0].winner
                return best.level.throughput if best else 0

            met, rate, missed = 0, 0.0, 4
            while (higher := within_slo(missed)) > rate * FLAT:
                met, rate, missed = missed, higher, 2 * missed
            while not higher and missed - met > 1 and missed > met * RESOLUTION:
                middle = max(round(math.sqrt(met * missed)), met + 1)
                met, missed = (middle, missed) if within_slo(middle) else (met, middle)
        done.touch()
    best = api.rank(folder)[0].winner
    load = (best.level.throughput, best.level.concurrency) if best else (0, 0)
    return Found(load[0], prefill, decode, load[1])


def compared(name: str, out: Path) -> str:
    tuning = api.tune(
        "smollm2-mocker", gpus=GPUS, out=out / name / "tune", resume=True, **keywords(name, out)
    )
    if not (tuning and (best := tuning.best)):
        return f"{name}: tune found nothing"
    layouts = [pair for pair in itertools.product(range(1, GPUS), repeat=2) if sum(pair) <= GPUS]
    grid = {pair: best_of_layout(name, out, *pair) for pair in layouts}
    top, counts = max(grid.values()), (best.prefill_workers or 0, best.decode_workers or 0)
    found = Found(best.tput_per_gpu, *counts, best.concurrency)
    own, in_grid = (each.throughput / top.throughput for each in (found, grid[counts]))
    points = len(api.load_results(out / name / "grid").points)
    return (
        f"{name}: the grid has {top}, and tune {found} ({own:.1%}, or {in_grid:.1%} by the grid's "
        f"figure), from {len(tuning.trials)} of {len(grid)} layouts, "
        f"{len(tuning.results.points)} of {points} points and "
        f"{tuning.loads} of {sum(map(sum, layouts))} loads"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="for the runs; those that it has are not repeated")
    parser.add_argument("--scenario", action="append", choices=list(SCENARIOS))
    parser.add_argument("--side-by-side", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["ORCH_HOME"] = str(arguments.out.absolute() / "home")
    print("Simulated tokens a second for each GPU:")
    with ThreadPoolExecutor(arguments.side_by_side) as pool:
        for line in pool.map(lambda x: compared(x, arguments.out), arguments.scenario or SCENARIOS):
            print(line, flush=True)


if __name__ == "__main__":
    main()
