"""Faults that can be asked for by name, through a worker's env."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

FAULTS_VARIABLE = "ORCH_SIM_FAULT"
LOAD_VARIABLE = "ORCH_SIM_LOAD_SECONDS"

FAULTS = {
    "crash-on-load": "runs out of memory while it loads",
    "hang-on-load": "never finishes loading",
    "crash-under-load": "dies once it has 8 requests at a time",
    "ignore-sigterm": "stops only for SIGKILL",
    "transfer-fails": "is healthy, but every KV transfer fails",
    "garbage": "answers in a jumble of scripts",
    "wrong-under-load": "answers fluently and wrongly while it has more than 8 requests",
    "zero-tokens": "ends every stream well, with no token in it",
    "slow": "takes 15 times as long over each token",
    "unhealthy-under-load": "fails its health checks once it has had 8 requests at a time",
}


@dataclass(frozen=True)
class Behaviour:
    faults: frozenset[str]
    load_seconds: float

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        """Raises ValueError for an unknown fault or a bad time."""
        faults = frozenset(env.get(FAULTS_VARIABLE, "").replace(",", " ").split())
        if unknown := sorted(faults - FAULTS.keys()):
            raise ValueError(f'{FAULTS_VARIABLE}: "{unknown[0]}" is not a simulated fault')
        try:
            return cls(faults, float(env.get(LOAD_VARIABLE, 1)))
        except ValueError:
            raise ValueError(f"{LOAD_VARIABLE} is not a number of seconds") from None
