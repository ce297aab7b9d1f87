"""Plotly figures, as the plain data that its JavaScript takes."""

import html
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from orchestrator.results import Point
from orchestrator.results.comparison.compare import ComparisonOutcome
from orchestrator.results.comparison.rows import figure_text
from orchestrator.results.load_level import LoadLevel, Measure, load_levels_of, pareto_front
from orchestrator.results.ranking import Ranking
from orchestrator.results.runs import Section
from orchestrator.spec.schema.slo import Slo, SloLimit


@dataclass(frozen=True)
class PlottedPoint:
    """The repeats of one point that are not invalid."""

    series: str
    load: LoadLevel

    def has(self, *measures: Measure) -> bool:
        return all(map(self.load.values, measures))

    def mean(self, measure: Measure) -> float:
        return statistics.fmean(self.load.values(measure))

    def deviation(self, measure: Measure) -> float:
        return statistics.stdev(values) if len(values := self.load.values(measure)) > 1 else 0


@dataclass(frozen=True)
class Series:
    name: str
    number: int  # of its run, which gives its colour
    spots: list[PlottedPoint]
    invalid: list[Point]


def series_of(name: str, number: int, points: Sequence[Point]) -> Series:
    sound = load_levels_of(point for point in points if point.verdict != "invalid")
    invalid = [point for point in points if point.verdict == "invalid"]
    return Series(name, number, [PlottedPoint(name, load) for load in sound], invalid)


def latency_of(name: str, statistic: str = "median") -> Measure:
    return lambda point: point.figure(f"{statistic}_{name}_ms")


def interactivity(point: Point) -> float | None:
    return point.interactivity


def throughput(point: Point) -> float | None:
    return point.throughput


Figure = dict[str, Any]

COLOURS = (
    "#2563eb", "#ea580c", "#059669", "#9333ea", "#0891b2", "#ca8a04",
    "#db2777", "#4d7c0f", "#78350f", "#475569", "#818cf8", "#2dd4bf",
)  # fmt: skip
SYMBOLS = ("circle", "square", "diamond", "triangle-up")
VERDICTS = {"better": "#059669", "worse": "#dc2626", "same": "#64748b", "inconclusive": "#ca8a04"}
SLO_COLOUR = "#be123c"
MOST_LABELLED = 24
MOST_CHANGE = 2


def frontier(section: Section, series: Sequence[Series], ranking: Ranking | None) -> Figure:
    slo = ranking.slo if ranking else None
    series = _measured(series, interactivity, throughput)
    spots = [spot for each in series for spot in each.spots]
    front = [load for _, load in pareto_front((spot.series, spot.load) for spot in spots)]
    line = {
        "name": "Pareto front",
        "x": [load.interactivity for load in front],
        "y": [load.throughput for load in front],
        "mode": "lines+markers",
        "line": {"color": "rgba(250,204,21,.4)", "width": 9},
        "marker": {"color": "rgba(250,204,21,.4)", "size": 20},
        "hoverinfo": "skip",
    }
    curves = [_curve(each, interactivity, throughput, slo) for each in series]
    for curve, each in zip(curves, series, strict=True):
        labelled = (
            each.spots
            if len(spots) <= MOST_LABELLED
            else [s for s in each.spots if s.load in front]
        )
        curve |= {
            "mode": "lines+markers+text",
            "text": [spot.load.label if spot in labelled else "" for spot in each.spots],
            "textposition": "top right",
            "cliponaxis": False,
            "textfont": {"size": 10, "color": "#64748b"},
        }
    total = "Total tokens/s" + (" per GPU" if section.has_gpus else "")
    statistic = "p90" if section.is_replay else "median"
    axes = (f"Tokens/s per user (1000 / {statistic} TPOT)", total)
    layout = layout_of(*axes, section.simulated, height=520)
    layout["xaxis"]["rangemode"] = "tozero"
    # A limit on another statistic than the axis has is drawn on the chart of its own latency.
    limits = [x for x in _limits_on("tpot", slo) if x.statistic == statistic]
    layout["shapes"] = [_limit_line("x", 1000 / limit.ms) for limit in limits]
    marks = [*_invalid(series, interactivity, throughput), *_winner(ranking)]
    return {"data": [line, *curves, *marks], "layout": layout}


def latencies(section: Section, series: Sequence[Series], slo: Slo | None) -> list[Figure]:
    """A latency is shown by the statistic of each limit on it, or else by its median."""
    found: list[Figure] = []
    for name in ("ttft", "tpot", "e2el"):
        limits = _limits_on(name, slo)
        found += [_latency(section, series, name, slo, limit) for limit in limits]
        if not limits and name != "e2el":
            found.append(_latency(section, series, name, slo, None))
    return found


def _limits_on(latency: str, slo: Slo | None) -> list[SloLimit]:
    return [limit for limit in (slo.limits if slo else ()) if limit.latency == latency]


def _limit_line(axis: str, value: float) -> Figure:
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": value, f"{axis}1": value, f"{other}0": 0, f"{other}1": 1}
    label = {"text": "SLO", "font": {"color": SLO_COLOUR, "size": 11}, "textangle": 0}
    label |= {"textposition": "end", "yanchor": "bottom"}
    line = {"color": SLO_COLOUR, "dash": "dash", "width": 1.5}
    return {"type": "line", f"{other}ref": "paper", "line": line, "label": label} | ends


def _winner(ranking: Ranking | None) -> list[Figure]:
    if not (ranking and ranking.slo and (best := ranking.winner) and best.level.interactivity):
        return []
    ring = {"color": SLO_COLOUR, "symbol": "circle-open", "size": 24, "line": {"width": 2}}
    place = {"x": [best.level.interactivity], "y": [best.level.throughput]}
    mark = {"name": "Best within the SLO", "mode": "markers", "marker": ring, "hoverinfo": "skip"}
    return [mark | place]


def _latency(
    section: Section, series: Sequence[Series], name: str, slo: Slo | None, limit: SloLimit | None
) -> Figure:
    statistic = limit.statistic if limit else "median"
    across = attrgetter("request_rate" if section.has_rates else "max_concurrency")
    series = _measured(series, up := latency_of(name, statistic))
    load = "Requests/s" if section.has_rates else "Concurrency"
    label = f"{statistic.replace('me', 'Me')} {name.upper()}, ms"
    layout = layout_of(load, label, section.simulated, height=340)
    layout["shapes"] = [_limit_line("y", limit.ms)] if limit else []
    widths = {s.mean(across) for each in series for s in each.spots}
    widths |= {across(point) for each in series for point in each.invalid}
    layout["xaxis"] |= {
        "type": "log",
        "tickvals": sorted(widths),
        "tickformat": "~r",
        "tickangle": 0,
    }
    curves = [_curve(each, across, up, slo) for each in series]
    return {
        "data": [*curves, *_invalid(series, across, up)],
        "layout": layout | {"showlegend": False},
    }


def changes(outcome: ComparisonOutcome) -> Figure:
    """Each change with its interval, over the band that counts as the same."""
    every = outcome.comparisons
    rows = {comparison: row for row, comparison in enumerate(every)}
    # One wild change or interval must not squeeze the rest into a line.
    shown = {c: min(c.change, MOST_CHANGE) for c in every}
    reach = 1.5 * max(2 * outcome.band, 0.01, *map(abs, shown.values()))
    data = [
        {
            "name": verdict,
            "x": [shown[c] for c in found],
            "y": [rows[c] for c in found],
            "error_x": {
                "array": [0 if c.high is None else min(c.high, reach) - shown[c] for c in found],
                "arrayminus": [0 if c.low is None else max(shown[c] - c.low, 0) for c in found],
                "color": colour,
            },
            "mode": "markers",
            "marker": {"color": colour, "size": 8},
            "hovertext": [f"{c.change:+.1%}" for c in found],
            "hoverinfo": "text",
        }
        for verdict, colour in VERDICTS.items()
        if (found := [c for c in every if c.verdict == verdict])
    ]
    layout = layout_of(
        "B against A, with 95% intervals", "", outcome.simulated, 130 + 20 * len(every)
    )
    layout["xaxis"] |= {"tickformat": "+.0%", "zerolinecolor": "#64748b"}
    layout["xaxis"]["range"] = [-min(reach, 1), reach]
    layout["yaxis"] |= {
        "tickvals": list(range(len(every))),
        "ticktext": [_text(f"{c.label}  {c.metric}") for c in every],
        "range": [len(every) - 0.5, -0.5],
        "zeroline": False,
    }
    band = {"x0": -outcome.band, "x1": outcome.band, "yref": "paper", "y0": 0, "y1": 1}
    shade = {"type": "rect", "fillcolor": "rgba(100,116,139,.13)", "line": {"width": 0}}
    return {"data": data, "layout": layout | {"shapes": [band | shade]}}


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _measured(series: Sequence[Series], *measures: Measure) -> list[Series]:
    """Leaves out the points that lack one of a chart's figures."""
    return [
        replace(
            each,
            spots=[spot for spot in each.spots if spot.has(*measures)],
            invalid=[point for point in each.invalid if all(m(point) for m in measures)],
        )
        for each in series
    ]


def _curve(series: Series, across: Measure, up: Measure, slo: Slo | None) -> Figure:
    colour, symbol = colour_of(series.number), SYMBOLS[series.number // len(COLOURS) % len(SYMBOLS)]
    symbols = [symbol + "-open" * bool(slo and not spot.load.meets(slo)) for spot in series.spots]

    def bars(measure: Measure) -> Figure:
        deviations = [spot.deviation(measure) for spot in series.spots]
        return {"array": deviations, "visible": any(deviations), "color": colour, "thickness": 1}

    return {
        "name": _text(series.name),
        "x": [spot.mean(across) for spot in series.spots],
        "y": [spot.mean(up) for spot in series.spots],
        "error_x": bars(across),
        "error_y": bars(up),
        "mode": "lines+markers",
        "line": {"color": colour, "width": 1.5},
        "marker": {"size": 8, "symbol": symbols},
        "hovertext": list(map(_about, series.spots)),
        "hoverinfo": "text",
    }


def _invalid(series: Sequence[Series], across: Measure, up: Measure) -> list[Figure]:
    found = [(each.name, point) for each in series for point in each.invalid]
    trace = {
        "name": "Invalid",
        "x": [across(point) for _, point in found],
        "y": [up(point) for _, point in found],
        "mode": "markers",
        "marker": {"color": "#dc2626", "symbol": "x", "size": 11},
        "hovertext": [_why_invalid(name, point) for name, point in found],
        "hoverinfo": "text",
    }
    return [trace] if found else []


def _about(spot: PlottedPoint) -> str:
    def shown(measure: Measure) -> str:
        return figure_text(spot.mean(measure) if spot.has(measure) else None)

    verdicts = ", ".join(dict.fromkeys(point.verdict for point in spot.load.repeats))
    return _lines(
        f"{spot.series}, concurrency {spot.load.label}",
        f"{shown(throughput)} tokens/s, {shown(interactivity)} per user",
        f"TTFT {shown(latency_of('ttft'))} ms, TPOT {shown(latency_of('tpot'))} ms",
        f"{verdicts}; repeats: {len(spot.load.repeats)}",
    )


def _why_invalid(name: str, point: Point) -> str:
    reasons = textwrap.wrap("; ".join(point.reasons), 70, max_lines=5)
    return _lines(f"{name}, concurrency {point.slot.load_level}: invalid", *reasons)


def _lines(*lines: str) -> str:
    return "<br>".join(map(_text, lines))


def _text(text: str) -> str:
    """Plotly reads tags and entities in a label, and TeX between dollars."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def layout_of(across: str, up: str, simulated: bool, height: int) -> Figure:
    axis = {"gridcolor": "#eef2f6", "zerolinecolor": "#cbd5e1", "automargin": True}
    axis |= {"ticklabelstandoff": 4}  # The two zeros at the origin would touch.
    mark = {
        "text": "SIMULATED",
        "font": {"size": 32, "color": "rgba(180,83,9,.16)"},
        "showarrow": False,
        "xref": "paper",
        "yref": "paper",
        "x": 0.5,
        "y": 0.5,
    }
    return {
        "height": height,
        "margin": {"l": 60, "r": 20, "t": 30, "b": 50},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1e293b"},
        "xaxis": axis | {"title": {"text": across, "standoff": 8}},
        "yaxis": axis | {"title": {"text": up, "standoff": 10}, "rangemode": "tozero"},
        "hovermode": "closest",
        "showlegend": True,
        "annotations": [mark] if simulated else [],
    }
