"""Faults that can be asked for by name, through a worker's env."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

FAULTS_VARIABLE = "ORCH_SIM_FAULT"
LOAD_VARIABLE = "ORCH_SIM_LOAD_SECONDS"
PAUSES_VARIABLE = "ORCH_SIM_PAUSES"

log = logging.getLogger("simulator")

FAULTS = {
    "crash-on-load": "runs out of memory while it loads",
    "hang-on-load": "never finishes loading",
    "spin-on-load": "never finishes loading, and keeps a core busy",
    "hang-on-warm-up": "opens its port, and never becomes healthy",
    "other-layout": "reports half the tensor parallel size that it was given",
    "small-cache": "reports room for only one request on each rank",
    "crash-under-load": "dies once it has 8 requests at a time",
    "ignore-sigterm": "stops only for SIGKILL",
    "transfer-fails": "is healthy, but every KV transfer fails",
    "garbage": "answers in a jumble of scripts",
    "wrong-under-load": "answers fluently and wrongly while it has more than 8 requests",
    "zero-tokens": "ends every stream well, with no token in it",
    "slow": "takes 15 times as long over each token",
    "slow-prefill": "takes 100 times as long over each token of a prompt",
    "slow-transfer": "takes half a second over each KV transfer, and retransmits",
    "one-rank": "gives every request to its first DP rank",
    "throttled": "has GPUs that are too hot",
    "unhealthy-under-load": "fails its health checks once it has had 8 requests at a time",
}


@dataclass(frozen=True)
class Behaviour:
    faults: frozenset[str]
    load_seconds: float
    pauses: str | None  # a folder

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        """Raises ValueError for an unknown fault or a bad time."""
        faults = frozenset(env.get(FAULTS_VARIABLE, "").replace(",", " ").split())
        if unknown := sorted(faults - FAULTS.keys()):
            raise ValueError(f'{FAULTS_VARIABLE}: "{unknown[0]}" is not a simulated fault')
        try:
            return cls(faults, float(env.get(LOAD_VARIABLE, 1)), env.get(PAUSES_VARIABLE))
        except ValueError:
            raise ValueError(f"{LOAD_VARIABLE} is not a number of seconds") from None

    async def spend(self, share: float, phase: str = "") -> None:
        """That share of the loading time, and longer while a file of the phase's name exists.

        It reads all the while, as a real load does.
        """
        end, pause = time.monotonic() + share * self.load_seconds, Path(self.pauses or "", phase)
        if is_paused := bool(self.pauses and phase and pause.exists()):
            log.warning("Paused: %s", phase)
        while (is_paused and pause.exists()) or time.monotonic() < end:
            with open("/dev/zero", "rb", buffering=0) as weights:
                weights.read(1 << 17)
            await asyncio.sleep(0.02)
