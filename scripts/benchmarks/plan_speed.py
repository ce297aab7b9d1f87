"""How long `orch plan` takes, beside the bare import of its libraries.

usage: .venv/bin/python scripts/benchmarks/plan_speed.py
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 15
PLAN = [str(Path(sys.executable).with_name("orch")), "plan", "dsr1-fp4-disagg", "--cluster", "none"]
LARGE = ["--hosts", "n[1-1024]", "--set", "prefill.workers=512", "--set", "decode.workers=512"]
LIBRARIES = (
    "import yaml, jinja2.sandbox, typer, rich.table, msgspec; from pydantic import BaseModel"
)
COMMANDS = {
    "bare import": [sys.executable, "-c", LIBRARIES],
    "plan": PLAN,
    "plan --json": [*PLAN, "--json"],
    "plan, 1024 nodes": [*PLAN, *LARGE],
    "plan --json, 1024 nodes": [*PLAN, *LARGE, "--json"],
}


def seconds(command: list[str]) -> float:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    subprocess.run(
        command, check=True, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def main() -> None:
    # Interleaved, so that a slow spell of the machine hits every command.
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"{name:26}{median:6.2f} s{median / medians[0]:6.1f} x the import")


if __name__ == "__main__":
    main()
