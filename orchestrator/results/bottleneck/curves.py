"""A point's series, summed for each role and thinned to what a chart can show."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.results.bottleneck.summary import Window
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
