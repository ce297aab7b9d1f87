"""The parts of a chart, which `templates/report/chart.html.j2` draws as SVG.

Positions are percentages of the plot's width and height. So a chart fits any screen with its text
at full size, and needs no script to be seen.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

Shape = Literal["circle", "square", "diamond", "triangle", "cross", "ring"]
Dash = Literal["solid", "dashed", "dotted"]

SHAPES: tuple[Shape, ...] = ("circle", "square", "diamond", "triangle")
_TICK_STEPS = 4  # A linear axis has about this many steps between its ticks.


def number_text(value: float | None) -> str:
    """Format a figure for reading, with three digits or more, or as "-" if it was not measured."""
    if value is None:
        return "-"
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


class Tick(NamedTuple):
    value: float
    label: str


@dataclass(frozen=True)
class Axis:
    """One axis of a chart: its title, its range and its labelled ticks."""

    title: str
    low: float
    high: float
    ticks: Sequence[Tick]
    is_logarithmic: bool = False

    @classmethod
    def linear(
        cls, title: str, values: Iterable[float], label: Callable[[float], str] = "{:,.10g}".format
    ) -> Self:
        """Return an axis that covers zero and all the values, with ticks at round numbers."""
        covered = [0.0, *values]
        step = _round_step((max(covered) - min(covered)) or 1)
        first = math.floor(min(covered) / step)
        last = max(math.ceil(max(covered) / step), first + 1)
        ticks = [Tick(index * step, label(index * step)) for index in range(first, last + 1)]
        return cls(title, ticks[0].value, ticks[-1].value, ticks)

    @classmethod
    def logarithmic(cls, title: str, values: Iterable[float]) -> Self:
        """Return a logarithmic axis with a tick at each of the values, which must be positive."""
        ticks = [Tick(value, f"{value:,g}") for value in sorted(set(values))]
        return cls(title, ticks[0].value / 1.2, ticks[-1].value * 1.2, ticks, is_logarithmic=True)

    @classmethod
    def categories(cls, title: str, labels: Sequence[str]) -> Self:
        """Return an axis on which the values 0, 1, 2 and so on stand for the labels, in order."""
        ticks = [Tick(index, label) for index, label in enumerate(labels)]
        return cls(title, -0.5, len(labels) - 0.5, ticks)

    def percent(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 at its low end to 100 at its high."""
        if self.is_logarithmic:
            fraction = math.log(value / self.low) / math.log(self.high / self.low)
        else:
            fraction = (value - self.low) / (self.high - self.low)
        return round(100 * fraction, 2)


def _round_step(span: float) -> float:
    """Return the smallest step of 1, 2 or 5 times a power of ten that suits a range of values."""
    wanted = span / (_TICK_STEPS + 1)
    power = 10.0 ** math.floor(math.log10(wanted))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)


@dataclass(frozen=True)
class Mark:
    """One value on a chart. Each spread is half the length of an error bar."""

    x: float
    y: float
    tooltip: str = ""
    label: str = ""
    x_spread: float = 0
    y_spread: float = 0
    is_hollow: bool = False


@dataclass(frozen=True)
class Series:
    """A line or set of markers on a chart, with its name and look. A None breaks the line."""

    name: str
    colour: str
    marks: Sequence[Mark | None]
    shape: Shape | None = "circle"  # With None, only the line is drawn.
    dash: Dash | None = "solid"  # With None, only the marks are drawn.
    width: float = 1.75

    @property
    def drawn_marks(self) -> list[Mark]:
        return [mark for mark in self.marks if mark]


class Guide(NamedTuple):
    """A labelled line across a chart at one value of an axis, such as the limit of an SLO."""

    axis: Literal["x", "y"]
    value: float
    label: str


class Band(NamedTuple):
    """A labelled stretch of the x axis."""

    start: float
    end: float
    label: str
    tooltip: str
    is_failure: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart of lines and marks. `height` is that of its plot, in pixels."""

    x: Axis
    y: Axis
    series: Sequence[Series]
    simulated: bool
    height: int = 220
    guides: Sequence[Guide] = ()
    bands: Sequence[Band] = ()
    has_legend: bool = True

    def left(self, x: float) -> float:
        """Return the percentage of the plot's width at which a value of x is drawn."""
        return self.x.percent(x)

    def top(self, y: float) -> float:
        """Return the percentage of the plot's height, from the top, at which a y is drawn."""
        return round(100 - self.y.percent(y), 2)

    def path(self, series: Series) -> str:
        """Return the SVG path of a series' line, in a square that is 100 units wide."""
        commands = []
        for previous, mark in itertools.pairwise([None, *series.marks]):
            if mark:
                commands.append(f"{'L' if previous else 'M'}{self.left(mark.x)} {self.top(mark.y)}")
        return "".join(commands)


def x_extent(series: Iterable[Series]) -> list[float]:
    """Return the values that an x axis must cover to show these series with their error bars."""
    return [mark.x + mark.x_spread for line in series for mark in line.drawn_marks]


def y_extent(series: Iterable[Series]) -> list[float]:
    """Return the values that a y axis must cover to show these series with their error bars."""
    return [mark.y + mark.y_spread for line in series for mark in line.drawn_marks]
