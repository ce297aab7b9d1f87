"""The charts of what the servers reported: the stages of TTFT, and their metrics over time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.results.bottleneck.summary import Window
from orchestrator.results.load_level import LoadLevel
from orchestrator.results.report.svg import (
    Axis,
    Band,
    Chart,
    Dash,
    Mark,
    Series,
    number_text,
    y_extent,
)
from orchestrator.results.report.wording import capitalize, level_text
from orchestrator.results.runs import Run
from orchestrator.results.schema.telemetry import TTFT_STAGES
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.results.store.series import NAMES, SeriesFolder, Table

STEPS = 48  # A metric is drawn with this many values for each measured point.
MOST_LEVELS = 12

Curve = NDArray[np.float64]

# A role has one colour throughout the page. A metric of the whole node has the role "".
_ROLE_COLOURS = {"prefill": "#0e7490", "decode": "#a16207", "server": "#475569", "": "#475569"}
# A wait has a lighter shade of the role that is waited for.
_STAGE_COLOURS = {
    "admission": "#fcd34d",
    "prefill_queue": "#a5f3fc",
    "prefill": _ROLE_COLOURS["prefill"],
    "transfer": "#334155",
    "decode_queue": "#d6b98c",
    "rest": "#cbd5e1",
}


class Metric(NamedTuple):
    """How one column of the sampled metrics is drawn."""

    chart: str  # The title of its chart.
    name: str = ""  # This follows the role in the legend, if the chart has several metrics.
    dash: Dash = "solid"
    is_counter: bool = False  # A counter is drawn as its rate.
    scale: float = 1


_TOKENS = "Tokens/s"
_REQUESTS = "Requests"
_CACHE = "KV cache in use, %"
_POWER = "Watts per GPU"
_NETWORK = "RDMA sent, GB/s"
_METRICS: dict[Table, dict[str, Metric]] = {
    "servers": {
        "prompt_tokens": Metric(_TOKENS, "input", "dashed", is_counter=True),
        "output_tokens": Metric(_TOKENS, "output", is_counter=True),
        "running": Metric(_REQUESTS, "running"),
        "waiting": Metric(_REQUESTS, "waiting", "dotted"),
        "unadmitted": Metric(_REQUESTS, "waiting", "dotted"),
        "in_flight": Metric(_REQUESTS, "in flight", "dashed"),
        "kv_usage": Metric(_CACHE, scale=100),
    },
    "gpus": {"power_w": Metric(_POWER)},
    "nics": {"sent_bytes": Metric(_NETWORK, is_counter=True, scale=1e-9)},
}
# These would only crowd the chart: prefill makes one token of output, and decode reads no prompt.
_HIDDEN = (("prefill", "output"), ("decode", "input"))

_Line = tuple[Metric, str]  # A line of a chart is one metric of one role.


class Stage(NamedTuple):
    """One stage of a request's TTFT, as a segment of a bar."""

    name: str
    colour: str
    ms: float
    percent: float  # Its width, where the longest bar of the chart is 100.


def ttft_stages(levels: Sequence[LoadLevel]) -> list[tuple[LoadLevel, list[Stage]]]:
    """Return the stages of the mean TTFT for each load level whose servers reported them."""
    means = [(level, _mean_stages(level)) for level in levels]
    longest = max((sum(stages.values()) for _, stages in means), default=0)
    bars = []
    for level, stages in means:
        segments = [
            Stage(TTFT_STAGES[key], _STAGE_COLOURS[key], ms, round(100 * ms / longest, 2))
            for key, ms in stages.items()
            if ms
        ]
        if segments:
            bars.append((level, segments))
    return bars


def _mean_stages(level: LoadLevel) -> dict[str, float]:
    repeats = [point.ttft_stages_ms for point in level.repeats if point.ttft_stages_ms]
    return {
        key: sum(stages.get(key, 0) for stages in repeats) / len(repeats)
        for key in TTFT_STAGES
        if any(key in stages for stages in repeats)
    }


class _Span(NamedTuple):
    """The stretch of a chart's time axis for one concurrency or rate, with its servers' metrics."""

    level: LoadLevel
    start: float
    end: float
    curves: dict[_Line, Curve]


def timeline_charts(run: Run, levels: Sequence[LoadLevel]) -> list[Chart]:
    """Chart the servers' metrics over time, with the last repeat of each level end to end."""
    spans: list[_Span] = []
    for level in levels[-MOST_LEVELS:]:
        point = level.repeats[-1]
        if point.series_start and point.duration:
            window = Window(point.series_start, point.series_start + point.duration)
            curves = _curves(RunFolder(run.folder).series(point.name), window)
            start = spans[-1].end if spans else 0.0
            spans.append(_Span(level, start, start + point.duration, curves))
    lines = {line for span in spans for line, curve in span.curves.items() if curve.any()}
    charts = []
    for title in (_TOKENS, _REQUESTS, _CACHE, _POWER, _NETWORK):
        shown = [line for line in sorted(lines) if line[0].chart == title and _is_shown(*line)]
        if shown:
            charts.append(_timeline_chart(title, shown, spans, run.simulated))
    return charts


def _is_shown(metric: Metric, role: str) -> bool:
    return role in _ROLE_COLOURS and (role, metric.name) not in _HIDDEN


def _line_name(metric: Metric, role: str) -> str:
    return f"{role} {metric.name}".strip() or "all nodes"


def _timeline_chart(
    title: str, lines: Sequence[_Line], spans: Sequence[_Span], simulated: bool
) -> Chart:
    series = []
    for metric, role in lines:
        marks = [mark for span in spans for mark in _marks(span, (metric, role))]
        series.append(
            Series(_line_name(metric, role), _ROLE_COLOURS[role], marks, None, metric.dash)
        )
    bands = []
    for span in spans:
        tooltip = [f"{capitalize(level_text(span.level))}. {title}, on average:"]
        for line in lines:
            if line in span.curves:
                tooltip.append(f"{_line_name(*line)}: {number_text(span.curves[line].mean())}")
        bands.append(Band(span.start, span.end, span.level.label, "\n".join(tooltip)))
    seconds = spans[-1].end
    ticks = [tick for tick in Axis.linear("", [seconds]).ticks if tick.value <= seconds]
    x_axis = Axis("Seconds of measuring, with each concurrency named above", 0, seconds, ticks)
    return Chart(x_axis, Axis.linear(title, y_extent(series)), series, simulated, 130, bands=bands)


def _marks(span: _Span, line: _Line) -> list[Mark | None]:
    """Return the chart points of one (metric, role) in one stretch of the time axis, or [] if none.

    A final None breaks the line before the next stretch.
    """
    if line not in span.curves:
        return []
    edges = np.linspace(span.start, span.end, STEPS + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    return [*map(Mark, middles.tolist(), span.curves[line].tolist()), None]


def _curves(series: SeriesFolder, window: Window) -> dict[_Line, Curve]:
    """Resample a point's server metrics to STEPS evenly spaced values for each (metric, role)."""
    edges = np.linspace(*window, STEPS + 1)
    by_line: dict[_Line, list[Curve]] = defaultdict(list)
    for table, metrics in _METRICS.items():
        for (role, column, *_), bins in _bin_samples(series, table, window).items():
            means = [sums[1:] / sums[0] for _, sums in sorted(bins.items())]
            times, values = np.array(means).T
            at_edges = np.interp(edges, times, values)
            metric = metrics[column]
            if metric.is_counter:
                curve = np.diff(at_edges).clip(min=0) / np.diff(edges)
            else:
                curve = (at_edges[1:] + at_edges[:-1]) / 2
            by_line[metric, role].append(curve * metric.scale)
    return {line: _combine(line[0], np.array(curves)) for line, curves in by_line.items()}


def _combine(metric: Metric, curves: Curve) -> Curve:
    """Merge the curves of a role's ranks or GPUs: the fullest cache, the mean power, or the sum."""
    if metric.chart == _CACHE:
        return np.asarray(curves.max(axis=0))
    if metric.chart == _POWER:
        return np.asarray(curves.mean(axis=0))
    return np.asarray(curves.sum(axis=0))


def _bin_samples(
    series: SeriesFolder, table: Table, window: Window
) -> dict[tuple[str, ...], dict[int, Curve]]:
    """Sum one CSV file of a point's sampled metrics into STEPS time bins over the window.

    The result has the bins of each metric of each rank or GPU. A bin holds its number of samples,
    the sum of their times and the sum of their values. The nearest sample before the window is kept
    as bin -1, and the nearest after it as bin STEPS.
    """
    by_source: dict[tuple[str, ...], dict[int, Curve]] = defaultdict(dict)
    for row in series.read(table):
        position = int((row["time"] - window.start) / window.seconds * STEPS // 1)
        step = min(max(position, -1), STEPS)
        for column in _METRICS[table].keys() & row.keys():
            bins = by_source[row.get("role", ""), column, *(row[name] for name in NAMES[table])]
            sample = np.array([1, row["time"], row[column]])
            if step < 0 or step not in bins:
                bins[step] = sample
            elif step < STEPS:
                bins[step] += sample
    return by_source
