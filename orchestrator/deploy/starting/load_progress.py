"""Tells a slow load from a hung one. The log is not enough, as a quiet level hides the phases."""

import re
from dataclasses import dataclass, field

FIRM_BYTES_PER_SECOND = 256 << 10  # far above what answering health checks takes
FIRM_MEMORY_GROWTH = 16 << 20
BUSY_CORE_FRACTION = 0.2

_ACCESS_LINE = re.compile(r'"(GET|POST) /')


@dataclass(frozen=True)
class Activity:
    """What a process and all its children have used since it started."""

    cpu_seconds: float
    memory_bytes: int
    io_bytes: int
    own_ports: list[int]
    foreign_ports: list[int]  # those of its ports on which something else listens


@dataclass
class LoadProgress:
    """Records when a loading process last made progress, and when it last showed any life.

    CPU use and log lines count only as life, since a deadlocked collective produces both.
    """

    advanced_at: float  # when it last read, grew, opened a port or began a phase
    alive_at: float
    latest: Activity | None = None
    noted_at: float = 0
    _most_memory: int = 0
    _last_line: str = ""
    _milestones: set[object] = field(default_factory=set)

    def note(self, now: float, activity: Activity | None, phase: str, lines: list[str]) -> None:
        """Records one poll. A process whose `activity` cannot be read is taken to be alive."""
        before, seconds = self.latest or activity, now - self.noted_at
        line = next((x for x in reversed(lines) if not _ACCESS_LINE.search(x)), self._last_line)
        milestones = {phase, *(activity.own_ports if activity else ())}
        has_advanced, shows_life = not milestones <= self._milestones, line != self._last_line
        if activity and before:
            has_advanced |= activity.io_bytes - before.io_bytes > FIRM_BYTES_PER_SECOND * seconds
            shows_life |= activity.cpu_seconds - before.cpu_seconds > BUSY_CORE_FRACTION * seconds
            if activity.memory_bytes > self._most_memory + FIRM_MEMORY_GROWTH:
                has_advanced, self._most_memory = True, activity.memory_bytes
        if has_advanced:
            self.advanced_at = now
        if has_advanced or shows_life or not activity:
            self.alive_at = now
        self.latest, self.noted_at, self._last_line = activity, now, line
        self._milestones |= milestones
