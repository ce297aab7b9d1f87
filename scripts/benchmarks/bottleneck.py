"""Sets the bottleneck that orch names against an experiment, on Dynamo's mockers.

Each setting is drawn at random, and is measured as it is, with one more prefill worker, and with
one more decode worker. Run scripts/install-dynamo first. Dynamo listens on every interface, so:

    unshare --net sh -c 'ip link set lo up && python scripts/benchmarks/bottleneck.py OUT'
"""

import argparse
import json
import math
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from orchestrator import api

CLUSTER = Path(__file__).parents[2] / ".venv-dynamo" / "cluster.yaml"
ROLES = ("prefill", "decode")
BLOCK_TOKENS, BYTES_A_TOKEN = 64, 23_040
HELPS, NOISE = 0.1, 0.03  # gains in throughput


def drawn(chance: random.Random) -> dict[str, Any]:
    def between(low: float, high: float) -> float:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))), 3)

    isl, osl = round(between(256, 3000)), round(between(12, 64))
    streams = chance.choice([1, 2, 4, 8, 12, 16, 24])
    room = chance.randint(2, 6)
    decode = chance.choice(
        [
            {},
            {"max-num-seqs": room},
            {"num-gpu-blocks-override": room * math.ceil((isl + osl) / BLOCK_TOKENS)},
        ]
    )
    is_slow = chance.random() < 0.15
    link = (
        {"kv-transfer-bandwidth": isl * BYTES_A_TOKEN / 1e9 / between(0.5, 1.5)} if is_slow else {}
    )
    return {
        "prefill": {
            "workers": chance.choice([1, 1, 2]),
            "flags": {"speedup-ratio": between(0.05, 1.5)},
        },
        "decode": {
            "workers": chance.choice([1, 1, 2]),
            "flags": {"speedup-ratio": between(0.2, 1)} | decode,
        },
        "flags": link,
        "sweep": {
            "isl": isl,
            "osl": osl,
            "concurrency": streams,
            "num_prompts": max(6 * streams, 24),
            "warmups_per_stream": 1,
        },
    }


def measured(number: int, setting: dict[str, Any], out: Path) -> dict[str, api.Point]:
    """Measure a setting as it is, and then with one more worker in each role in turn."""
    ports = {"worker": 10_000 + 200 * number, "router": 9000 + number}
    site = json.loads(CLUSTER.read_text()) | {"hosts": "127.0.0.1", "ports": ports}
    (folder := out / str(number)).mkdir(parents=True, exist_ok=True)
    (cluster := folder / "site.json").write_text(json.dumps(site))
    changes: dict[str, dict[str, Any]] = {"as drawn": {}}
    changes |= {role: {f"{role}.workers": setting[role]["workers"] + 1} for role in ROLES}
    return {
        name: api.run(
            "smollm2-mocker",
            set={"name": f"setting-{number}"} | setting | change,
            cluster=cluster,
            out=folder / name,
            preflight=False,
            resume=True,
        ).points[0]
        for name, change in changes.items()
    }


def judged(points: dict[str, api.Point]) -> tuple[str, dict[str, float]]:
    """Check a verdict against the gain in throughput from one more worker of each role.

    A worker of the blamed role must help, and at least as much as one of the other role. If the
    verdict blames neither role, then neither worker may help.
    """
    base = points["as drawn"]
    assert base.bottleneck
    rates = {name: point.output_throughput or math.nan for name, point in points.items()}
    gains, stage = (
        {role: rates[role] / rates["as drawn"] - 1 for role in ROLES},
        base.bottleneck.stage,
    )
    if stage == "unknown":
        return stage, gains
    best = max(gains.values())
    agrees = gains[stage] > max(NOISE, best - NOISE) if stage in ROLES else best < HELPS
    return "agrees" if agrees else "WRONG", gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="for the runs; those that it has are not repeated")
    parser.add_argument("--settings", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--side-by-side", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["ORCH_HOME"] = str(arguments.out.absolute() / "home")
    chance = random.Random(arguments.seed)
    settings = [drawn(chance) for _ in range(arguments.settings)]
    outcomes: Counter[str] = Counter()
    with ThreadPoolExecutor(arguments.side_by_side) as pool:
        every = pool.map(lambda n: measured(n, settings[n], arguments.out), range(len(settings)))
        for number, points in enumerate(every):
            (outcome, gains), found = judged(points), points["as drawn"].bottleneck
            assert found
            outcomes[outcome] += 1
            said = ", ".join(f"{role} {gain:+.0%}" for role, gain in gains.items())
            print(f"{number:3} {outcome:8} {found.stage:9}{found.cause:15}{said}", flush=True)
    print(f"Of {len(settings)} simulated settings: {dict(outcomes)}")


if __name__ == "__main__":
    main()
