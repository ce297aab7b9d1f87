"""What nvidia-smi says of the GPUs. It takes a second to start, so one is kept running."""

from __future__ import annotations

import atexit
import contextlib
import os
import pty
import re
import subprocess
import time

# The newer name, clocks_event_reasons, would fail the whole query on an older driver.
_FIELDS = (
    "index", "power.draw", "clocks.sm", "temperature.gpu", "utilization.gpu", "memory.used",
    "ecc.errors.uncorrected.volatile.total", "clocks_throttle_reasons.active",
)  # fmt: skip
_COLUMNS = {
    "power_w": 1, "clock_mhz": 1, "temperature_c": 1, "busy": 100, "memory_gib": 1024,
    "ecc_errors": 1,
}  # fmt: skip
_POWER_CAP, _SLOWDOWNS = 0x4, 0x8 | 0x20 | 0x40 | 0x80
_FRESH_SECONDS, _RESTART_SECONDS = 1.5, 10


class NvidiaGpus:
    def __init__(self) -> None:
        self._program: subprocess.Popen[bytes] | None = None
        self._output, self._unfinished, self._read_at = -1, b"", float("-inf")
        self._latest: dict[int, tuple[float, dict[str, float]]] = {}
        atexit.register(self.stop)

    def read(self) -> dict[int, dict[str, float]]:
        now = time.monotonic()
        if now - self._read_at > _RESTART_SECONDS:  # What it printed meanwhile is stale.
            self._start()
        self._read_at = now
        with contextlib.suppress(OSError):
            while data := os.read(self._output, 1 << 16):
                self._unfinished += data
        *lines, self._unfinished = self._unfinished.split(b"\n")
        for line in lines:
            index, *cells = (cell.strip() for cell in line.decode("latin-1").split(","))
            if index.isdecimal() and len(cells) == len(_FIELDS) - 1:
                self._latest[int(index)] = (now, _reading(cells))
        return {n: found for n, (at, found) in self._latest.items() if now - at <= _FRESH_SECONDS}

    def stop(self) -> None:
        if self._program:
            self._program.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # A hung driver may hold it.
                self._program.wait(1)
            os.close(self._output)
            self._program, self._output, self._unfinished = None, -1, b""

    def _start(self) -> None:
        """On a terminal it prints each line at once, and is hung up on if the agent is killed."""
        self.stop()
        query = [f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"]
        self._output, terminal = pty.openpty()
        os.set_blocking(self._output, False)
        with open(terminal, "wb") as output:
            self._program = subprocess.Popen(
                ["setsid", "-c", "nvidia-smi", *query, "-lms", "500"],
                stdin=output,
                stdout=output,
                stderr=subprocess.DEVNULL,
            )


def _reading(cells: list[str]) -> dict[str, float]:
    """What a GPU lacks is printed as words, such as [N/A]."""
    found = {
        column: float(cell) / unit
        for (column, unit), cell in zip(_COLUMNS.items(), cells)
        if re.fullmatch(r"\d+(\.\d+)?", cell)
    }
    if re.fullmatch("0x[0-9A-Fa-f]+", cells[-1]):
        reasons = int(cells[-1], 16)
        found["power_capped"] = float(bool(reasons & _POWER_CAP))
        found["throttled"] = float(bool(reasons & _SLOWDOWNS))
    return found
