"""Progress on a terminal: a board that is redrawn in place, below all that is printed.

Its lines are short, since a terminal that is made narrower wraps long ones and strands their ends.
"""

import threading
import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator.cli.output import STATE_STYLES, elapsed, err
from orchestrator.progress.events import Phase, Progress, Starting

BAR_WIDTH = 16
FRAMES_PER_SECOND = 4


class Board:
    """The live display, with a panel for each lane. The lanes' threads may call it at once."""

    def __init__(self) -> None:
        self._panels: dict[str, tuple[Progress | Starting, float]] = {}  # with when each began
        self._changing = threading.Lock()
        self._live: Live | None = None

    def show(self, prefix: str, step: Progress | Starting) -> None:
        with self._changing:
            before, began = self._panels.get(prefix, (None, 0))
            goes_on = (
                isinstance(before, Progress)
                and isinstance(step, Progress)
                and (before.step == step.step and before.done <= step.done)
            )
            self._panels[prefix] = (step, began if goes_on else time.monotonic())
            if not self._live:
                self._live = Live(
                    console=err,
                    get_renderable=self._drawn,
                    refresh_per_second=FRAMES_PER_SECOND,
                    transient=True,
                    redirect_stdout=False,
                )
                self._live.start(refresh=True)

    def end(self, prefix: str) -> None:
        with self._changing:
            if self._live and self._panels.keys() <= {prefix}:
                self._live.stop()
                self._live = None
            last = self._panels.pop(prefix, None)
        if last and isinstance(last[0], Starting):  # how far each process got stays on the screen
            err.print(self._panel(prefix, *last), soft_wrap=False)

    def _drawn(self) -> RenderableType:
        return Group(*(self._panel(prefix, *each) for prefix, each in self._panels.copy().items()))

    def _panel(self, prefix: str, step: Progress | Starting, began: float) -> RenderableType:
        if isinstance(step, Starting):
            return _phase_table(prefix, step.phases, err.height // max(len(self._panels), 1) - 2)
        return _bar(prefix, step.step, step.done, step.total, time.monotonic() - began)


def _heading(text: str) -> Text:
    return Text.assemble((elapsed(), "cyan"), "  ", text, no_wrap=True, overflow="ellipsis")


def _phase_table(prefix: str, phases: Sequence[Phase], most_rows: int) -> RenderableType:
    rows = [(phase.process, phase.host, phase.name) for phase in phases]
    if len(rows) > most_rows:
        counts = Counter((phase.role, phase.name) for phase in phases)
        rows = [(role, f"x {count}", name) for (role, name), count in counts.items()]
    table = Table.grid(padding=(0, 2))
    for name, where, phase in rows:
        table.add_row(
            Text(f"  {name}"), Text(where, "dim"), Text(phase, STATE_STYLES.get(phase, ""))
        )
    done = sum(phase.name in ("healthy", "ready") for phase in phases)
    return Group(_heading(f"{prefix}{done} of {len(phases)} healthy"), table)


def _bar(prefix: str, label: str, finished: int, total: int, seconds: float) -> RenderableType:
    if not total:
        return _heading(prefix + label)
    # Requests finish in waves, so the first few say little about the pace.
    left = seconds * (total - finished) / finished if finished > total / 8 else 0
    line = Table.grid(padding=(0, 1))
    line.add_row(
        " ",
        ProgressBar(total, finished, width=BAR_WIDTH),
        f"{finished}/{total}" + (f", {_roughly(left)} left" if left >= 5 else ""),
    )
    return Group(_heading(prefix + label), line)


def _roughly(seconds: float) -> str:
    """In words, so that it is not taken for a second clock."""
    return f"about {seconds / 60:.0f} min" if seconds >= 90 else f"about {5 * round(seconds / 5)} s"
