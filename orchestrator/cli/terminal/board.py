"""Live progress on a terminal, which is redrawn in place below everything else that is printed.

The lines are kept short. If the user narrows the window, a long line wraps, and a redraw then
leaves the line's end on the screen.
"""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal.output import STATE_STYLES, count_healthy, elapsed, err, wrap
from orchestrator.progress.events import Phase, Progress, Starting

_BAR_WIDTH = 16
_FRAMES_PER_SECOND = 4


class _Panel(NamedTuple):
    step: Progress | Starting
    started_at: float


class Board:
    """A live display with one panel for each operation that is running. It is thread-safe.

    Operations that run side by side are told apart by their `prefix`, such as "lane 2: ".
    """

    def __init__(self) -> None:
        self._panels: dict[str, _Panel] = {}
        self._lock = threading.Lock()
        self._live: Live | None = None

    def show(self, prefix: str, step: Progress | Starting) -> None:
        """Show an operation's progress in its panel of the live display, starting that if needed.

        `prefix`, such as "lane 2: ", tells apart the operations that run side by side.
        """
        with self._lock:
            previous = self._panels.get(prefix)
            if previous and _continues(previous.step, step):
                self._panels[prefix] = _Panel(step, previous.started_at)
            else:
                self._panels[prefix] = _Panel(step, time.monotonic())
            if not self._live:
                self._live = Live(
                    console=err,
                    get_renderable=self._render,
                    refresh_per_second=_FRAMES_PER_SECOND,
                    transient=True,
                    redirect_stdout=False,
                )
                self._live.start(refresh=True)

    def end(self, prefix: str) -> None:
        """Remove an operation's progress panel, and stop the live display if it was the last.

        `prefix` names the operation. If it was starting processes, print how many of them are
        healthy.
        """
        with self._lock:
            if self._live and self._panels.keys() <= {prefix}:
                self._live.stop()
                self._live = None
            panel = self._panels.pop(prefix, None)
        if panel and isinstance(panel.step, Starting):
            self.log(prefix, count_healthy([phase.name for phase in panel.step.phases]))

    def log(self, prefix: str, text: str) -> None:
        """Print a line that stays on the screen, above the live display."""
        clock = elapsed()
        line = wrap(f"{clock}  {prefix}{text}", err)
        line.stylize("cyan", 0, len(clock))
        err.print(line)

    def _render(self) -> RenderableType:
        panels = self._panels.copy()  # Rich calls this from its own thread, without the lock.
        return Group(*(self._render_panel(prefix, panel) for prefix, panel in panels.items()))

    def _render_panel(self, prefix: str, panel: _Panel) -> RenderableType:
        if isinstance(panel.step, Starting):
            max_rows = err.height // max(len(self._panels), 1) - 2
            return _phase_table(prefix, panel.step.phases, max_rows)
        return _progress_bar(prefix, panel.step, time.monotonic() - panel.started_at)


def _continues(previous: Progress | Starting, step: Progress | Starting) -> bool:
    """Return whether `step` reports further progress on the same work as `previous`."""
    if not (isinstance(previous, Progress) and isinstance(step, Progress)):
        return False
    return previous.step == step.step and previous.done <= step.done


def _heading(text: str) -> Text:
    return Text.assemble((elapsed(), "cyan"), "  ", text, no_wrap=True, overflow="ellipsis")


def _phase_table(prefix: str, phases: Sequence[Phase], max_rows: int) -> RenderableType:
    """Draw each process's start-up phase, or counts by role if the processes exceed `max_rows`."""
    rows = [(phase.process, phase.host, phase.name) for phase in phases]
    if len(rows) > max_rows:
        counts = Counter((phase.role, phase.name) for phase in phases)
        rows = [(role, f"x {count}", name) for (role, name), count in counts.items()]
    table = Table.grid(padding=(0, 2))
    for name, detail, state in rows:
        table.add_row(
            Text(f"  {name}"), Text(detail, "dim"), Text(state, STATE_STYLES.get(state, ""))
        )
    return Group(_heading(prefix + count_healthy([phase.name for phase in phases])), table)


def _progress_bar(prefix: str, step: Progress, seconds: float) -> RenderableType:
    """Draw a step that has run for `seconds`, with a bar and the time left if its size is known."""
    heading = _heading(prefix + step.step)
    if not step.total:
        return heading
    label = f"{step.done}/{step.total}"
    # Requests finish in waves, so the first few say little about the pace.
    if step.done > step.total / 8:
        seconds_left = seconds * (step.total - step.done) / step.done
        if seconds_left >= 5:
            label += f", {_format_estimate(seconds_left)} left"
    line = Table.grid(padding=(0, 1))
    line.add_row(" ", ProgressBar(step.total, step.done, width=_BAR_WIDTH), label)
    return Group(heading, line)


def _format_estimate(seconds: float) -> str:
    """Round a time to words such as "about 3 min", which cannot be mistaken for the clock."""
    return f"about {seconds / 60:.0f} min" if seconds >= 90 else f"about {5 * round(seconds / 5)} s"
