"""Tells a slow model load from a hung one, by what the loading process uses and logs.

The log alone is not enough, because a quiet log level hides the phases of a model load.
"""

import re
from dataclasses import dataclass, field

# Reading or growing by more than this is progress. Answering health checks takes far less.
PROGRESS_BYTES_PER_SECOND = 256 << 10
PROGRESS_MEMORY_GROWTH = 16 << 20
BUSY_CORE_FRACTION = 0.2  # A process that uses more of a CPU core than this is alive.

_ACCESS_LOG_LINE = re.compile(r'"(GET|POST) /')


@dataclass(frozen=True)
class ResourceUse:
    """What a process and all its children have used since the process started."""

    cpu_seconds: float
    memory_bytes: int
    io_bytes: int
    own_ports: list[int]  # those of its planned ports on which it listens
    foreign_ports: list[int]  # those of its planned ports on which another program listens


@dataclass
class LoadProgress:
    """Records when a loading process last made progress, and when it last showed any life.

    CPU use and log lines count only as life, since a deadlocked collective produces both.
    """

    advanced_at: float  # when it last read data, grew, opened a port or began a phase
    alive_at: float  # when it last advanced, used the CPU or logged a new line
    latest: ResourceUse | None = None
    noted_at: float = 0  # when it was last polled
    _peak_memory: int = 0
    _last_line: str = ""
    _milestones: set[object] = field(default_factory=set)  # the phases and ports seen so far

    def note(self, now: float, use: ResourceUse | None, phase: str, lines: list[str]) -> None:
        """Record one poll of the process, with the last lines of its log.

        `use` is None if the process's resource use cannot be read. It then counts as alive.
        """
        own_lines = [line for line in lines if not _ACCESS_LOG_LINE.search(line)]
        last_line = own_lines[-1] if own_lines else self._last_line
        milestones = {phase, *(use.own_ports if use else ())}
        has_advanced = not milestones <= self._milestones
        shows_life = last_line != self._last_line
        if use:
            before = self.latest or use
            seconds = now - self.noted_at
            has_advanced |= use.io_bytes - before.io_bytes > PROGRESS_BYTES_PER_SECOND * seconds
            shows_life |= use.cpu_seconds - before.cpu_seconds > BUSY_CORE_FRACTION * seconds
            if use.memory_bytes > self._peak_memory + PROGRESS_MEMORY_GROWTH:
                has_advanced = True
                self._peak_memory = use.memory_bytes
        if has_advanced:
            self.advanced_at = now
        if has_advanced or shows_life or not use:
            self.alive_at = now
        self.latest = use
        self.noted_at = now
        self._last_line = last_line
        self._milestones |= milestones
