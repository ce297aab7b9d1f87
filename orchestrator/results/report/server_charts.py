"""The report's findings in words, and its charts of what the servers showed."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.results import Point
from orchestrator.results.bottleneck.summary import Window
from orchestrator.results.report.charts import Figure, layout_of
from orchestrator.results.runs import Run
from orchestrator.results.schema.telemetry import TTFT_STAGES
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.results.store.series import NAMES, SeriesFolder, Table

STEPS = 48

Curve = NDArray[np.float64]


class Plotted(NamedTuple):
    panel: str
    name: str = ""  # beside the role's
    is_counter: bool = False
    scale: float = 1


PANELS = ("Tokens/s", "Requests", "KV cache, %", "Watts a GPU", "RDMA sent, GB/s")
_TOKENS, _REQUESTS, _CACHE, _POWER, _NETWORK = PANELS
_PLOTTED: dict[Table, dict[str, Plotted]] = {
    "servers": {
        "prompt_tokens": Plotted(_TOKENS, "in", is_counter=True),
        "output_tokens": Plotted(_TOKENS, "out", is_counter=True),
        "running": Plotted(_REQUESTS, "running"),
        "waiting": Plotted(_REQUESTS, "waiting"),
        "unadmitted": Plotted(_REQUESTS, "waiting"),
        "in_flight": Plotted(_REQUESTS, "in flight"),
        "kv_usage": Plotted(_CACHE, scale=100),
    },
    "gpus": {"power_w": Plotted(_POWER)},
    "nics": {"sent_bytes": Plotted(_NETWORK, is_counter=True, scale=1e-9)},
}


def curves_of(series: SeriesFolder, window: Window) -> dict[tuple[Plotted, str], Curve]:
    """Gives STEPS values for each figure and role, evenly over the window."""
    edges = np.linspace(*window, STEPS + 1)
    units: dict[tuple[Plotted, str], list[Curve]] = defaultdict(list)
    for table, columns in _PLOTTED.items():
        for (role, column, *_), bins in _binned(series, table, window).items():
            times, values = np.array([sums[1:] / sums[0] for _, sums in sorted(bins.items())]).T
            plotted, at_edges = columns[column], np.interp(edges, times, values)
            if plotted.is_counter:
                curve = np.diff(at_edges).clip(min=0) / np.diff(edges)
            else:
                curve = (at_edges[1:] + at_edges[:-1]) / 2
            units[plotted, role].append(curve * plotted.scale)
    return {key: _combined(key[0].panel, np.array(found)) for key, found in units.items()}


def _combined(panel: str, curves: Curve) -> Curve:
    found = (
        curves.max(0) if panel == _CACHE else curves.mean(0) if panel == _POWER else curves.sum(0)
    )
    return np.asarray(found)


def _binned(
    series: SeriesFolder, table: Table, window: Window
) -> dict[tuple[str, ...], dict[int, Curve]]:
    """A bin has its count, and the sums of its times and values. Outside, the nearest is kept."""
    found: dict[tuple[str, ...], dict[int, Curve]] = defaultdict(dict)
    for row in series.read(table):
        step = min(max((row["time"] - window.start) / window.seconds * STEPS // 1, -1), STEPS)
        for column in _PLOTTED[table].keys() & row.keys():
            bins = found[row.get("role", ""), column, *(row[name] for name in NAMES[table])]
            sample = np.array([1, row["time"], row[column]])
            if step < 0 or step not in bins:
                bins[int(step)] = sample
            elif step < STEPS:
                bins[int(step)] += sample
    return found


MOST_POINTS = 12
_STAGE_COLOURS = ("#f59e0b", "#93c5fd", "#2563eb", "#9333ea", "#059669", "#cbd5e1")
_ROLE_COLOURS = {"prefill": "#2563eb", "decode": "#059669", "server": "#7c3aed", "": "#475569"}
_DASHES = {"waiting": "dot", "in": "dash", "in flight": "dash"}
_PANEL_HEIGHT = 130


class Observed(NamedTuple):
    points: list[Point]  # one for each concurrency
    stages: Figure | None
    series: Figure | None


def observed_in(run: Run) -> Observed:
    """The last repeat that is not invalid speaks for its concurrency."""
    usable = (
        p
        for p in run.points
        if p.verdict != "invalid" or (p.bottleneck and p.bottleneck.stage == "client")
    )
    judged = (p for p in usable if p.bottleneck and p.bottleneck.cause != "not-observed")
    points = list({point.slot[:2]: point for point in judged}.values())
    return Observed(points, _stages(points, run.simulated), _series(run, points[-MOST_POINTS:]))


def _stages(points: Sequence[Point], simulated: bool) -> Figure | None:
    if not (points := [point for point in points if point.ttft_stages_ms]):
        return None
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label,
            "x": [point.ttft_stages_ms.get(stage) for point in points],
            "y": [point.slot.load_level for point in points],
            "marker": {"color": colour},
            "hovertemplate": f"{label}: %{{x:,.1f}} ms<extra></extra>",
        }
        for (stage, label), colour in zip(TTFT_STAGES.items(), _STAGE_COLOURS, strict=True)
        if any(stage in point.ttft_stages_ms for point in points)
    ]
    layout = layout_of("Mean TTFT, ms", "Concurrency", simulated, 110 + 30 * len(points))
    layout["yaxis"] |= {"type": "category", "autorange": "reversed"}
    return {"data": data, "layout": layout | {"barmode": "stack"}}


def _series(run: Run, points: Sequence[Point]) -> Figure | None:
    """The points lie end to end, without their warm-ups."""
    folder = RunFolder(run.folder)
    spans = [
        (p, Window(p.series_start, p.series_start + p.duration))
        for p in points
        if p.series_start and p.duration
    ]
    each = [curves_of(folder.series(point.name), window) for point, window in spans]
    keys = [key for key in dict.fromkeys(itertools.chain(*each)) if _is_telling(key, each)]
    if not keys:
        return None
    panels = [panel for panel in PANELS if any(plotted.panel == panel for plotted, _ in keys)]
    ends = list(itertools.accumulate((window.seconds for _, window in spans), initial=0.0))
    times = _joined(np.linspace(a, b, 2 * STEPS + 1)[1::2] for a, b in itertools.pairwise(ends))
    data, named = [], set()
    for plotted, role in keys:
        name = f"{role} {plotted.name}".strip()
        data.append(
            {
                "name": name,
                "showlegend": bool(plotted.name) and name not in named,
                "x": times,
                "y": _joined(curves.get((plotted, role)) for curves in each),
                "yaxis": f"y{panels.index(plotted.panel) + 1}",
                "mode": "lines",
                "line": {
                    "color": _ROLE_COLOURS[role],
                    "width": 1.5,
                    "dash": _DASHES.get(plotted.name, "solid"),
                },
            }
        )
        named.add(name)
    layout = layout_of(
        "Seconds of measured load", "", run.simulated, 90 + _PANEL_HEIGHT * len(panels)
    )
    axis = layout.pop("yaxis")
    for number, panel in enumerate(panels):
        domain = [1 - (number + 0.86) / len(panels), 1 - number / len(panels)]
        layout[f"yaxis{number + 1}"] = axis | {
            "domain": domain,
            "title": {"text": panel, "font": {"size": 11}, "standoff": 10},
        }
    layout["xaxis"] |= {"anchor": f"y{len(panels)}", "range": [0, ends[-1]]}
    layout["shapes"] = list(_bands([point for point, _ in spans], ends))
    return {"data": data, "layout": layout | {"hovermode": "x unified", "hoversubplots": "axis"}}


def _is_telling(key: tuple[Plotted, str], each: Sequence[dict[tuple[Plotted, str], Curve]]) -> bool:
    """Prefill's one token of output and the front end's totals would only crowd the chart."""
    plotted, role = key
    is_aside = role not in _ROLE_COLOURS or (role, plotted.name) in (
        ("prefill", "out"),
        ("decode", "in"),
    )
    return not is_aside and any(curves[key].any() for curves in each if key in curves)


def _joined(curves: Iterator[Curve | None]) -> list[float | None]:
    """A null breaks the line between two points, and wherever nothing was measured."""
    rows = ([None] * STEPS if c is None else [float(f"{v:.4g}") for v in c] for c in curves)
    return [value for row in rows for value in (*row, None)]


def _bands(points: Sequence[Point], ends: Sequence[float]) -> Iterator[Figure]:
    for number, (point, (start, end)) in enumerate(
        zip(points, itertools.pairwise(ends), strict=True)
    ):
        yield {
            "type": "rect",
            "layer": "below",
            "x0": start,
            "x1": end,
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "line": {"width": 0},
            "fillcolor": f"rgba(100,116,139,{0.08 * (number % 2)})",
            "label": {
                "text": point.slot.load_level,
                "textposition": "top center",
                "yanchor": "bottom",
            },
        }
