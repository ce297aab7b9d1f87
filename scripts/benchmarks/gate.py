"""How often `orch compare --fail-on-regression` passes, for a known loss and a known noise.

usage: .venv/bin/python scripts/benchmarks/gate.py [--nightlies FILE] [--trials N]

Each trial compares two made-up runs, with three concurrencies and usually three repeats. FILE has
real measurements to draw the noise from: JSON lines with `points`, each of which has `image`,
`total_tok_s`, `mean_ttft_ms` and `mean_tpot_ms`. The image that was measured most often is used.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from orchestrator.results import Point, RunRecord
from orchestrator.results.comparison.compare import compare
from orchestrator.results.comparison.criteria import Criteria
from orchestrator.results.runs import Results, Run
from orchestrator.results.schema.point import METHOD_VERSION
from orchestrator.spec.schema.sweep import Sweep

CONCURRENCIES = (16, 64, 256)
LOSSES = (0, 0.05, 0.07, 0.10, 0.22)


class Figures(NamedTuple):
    throughput: float
    tpot: float
    ttft: float
    tail: float


Draw = Callable[[random.Random], Figures]


def lognormal(steady: float, ttft: float, tail: float) -> Draw:
    """Return a draw with these relative deviations. TPOT is the inverse of throughput."""

    def draw(chance: random.Random) -> Figures:
        speed = chance.lognormvariate(0, steady)
        latencies = (chance.lognormvariate(0, sigma) for sigma in (ttft, tail))
        return Figures(speed, 1 / speed, *latencies)

    return draw


def resampled(path: Path) -> Draw:
    """Return a draw from the real measurements of one image. TTFT stands in for the tails too."""
    by_image = defaultdict(list)
    for series, line in enumerate(path.read_text().splitlines()):
        for point in json.loads(line)["points"]:
            by_image[series, point["image"]].append(point)
    points = max(by_image.values(), key=len)

    def draw(chance: random.Random) -> Figures:
        point, other = chance.choices(points, k=2)
        keys = ("total_tok_s", "mean_tpot_ms", "mean_ttft_ms")
        throughput, tpot, ttft = (point[key] for key in keys)
        return Figures(throughput, tpot, ttft, tail=other["mean_ttft_ms"])

    return draw


def made_up_run(
    chance: random.Random, of_repeat: Draw, of_launch: Draw, repeats: int, loss: float
) -> Results:
    launch, points = of_launch(chance), []
    for concurrency in CONCURRENCIES:
        for repeat in range(1, repeats + 1):
            figures = Figures(*(a * b for a, b in zip(launch, of_repeat(chance), strict=True)))
            keys = {
                "total_token_throughput": figures.throughput * (1 - loss),
                "output_throughput": figures.throughput * (1 - loss),
                "median_tpot_ms": figures.tpot / (1 - loss),
                "median_ttft_ms": figures.ttft,
                "p99_ttft_ms": figures.tail,
                "p90_itl_ms": launch.tail * of_repeat(chance).tail,
                "max_concurrency": concurrency,
                "repeat": repeat,
            }
            counts = {"isl": 1024, "osl": 1024, "num_prompts": 100, "completed": 100, "gpus": {}}
            verdict = {"simulated": True, "verdict": "valid", "reasons": [], "notes": []}
            points.append(
                msgspec.convert(keys | counts | verdict | {"method": METHOD_VERSION}, Point)
            )
    run = Run(Path("run"), "", RunRecord("run", "", "model", True, Sweep()), points, None)
    return Results(Path("run"), "run", False, [run], {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nightlies", type=Path)
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()

    none, usual = lognormal(0, 0, 0), lognormal(0.015, 0.15, 0.35)
    scenarios = {
        "1.5% between repeats": (usual, none, 3),
        "0.5% between repeats, 1.5% between launches": (
            lognormal(0.005, 0.15, 0.35),
            lognormal(0.015, 0.05, 0.05),
            3,
        ),
        "4% between repeats": (lognormal(0.04, 0.15, 0.35), none, 3),
        "4%, with 8 repeats": (lognormal(0.04, 0.15, 0.35), none, 8),
    }
    if options.nightlies:
        real = resampled(options.nightlies)
        scenarios["real nights, as repeats"] = (real, none, 3)
        scenarios["real nights, as launches with no other noise"] = (none, real, 3)

    print("| Noise |", " | ".join(f"Loss of {loss:.0%}" for loss in LOSSES), "|")
    for name, noise in scenarios.items():
        chance, shares = random.Random(0), []
        for loss in LOSSES:
            passes = 0
            for _ in range(options.trials):
                a, b = made_up_run(chance, *noise, 0), made_up_run(chance, *noise, loss)
                passes += compare(a, b, Criteria()).passes_gate
            shares.append(f"{passes / options.trials:.1%}")
        print(f"| {name} |", " | ".join(shares), "|", flush=True)


if __name__ == "__main__":
    main()
