"""Made-up series of a point of 10 s and 100 requests, and of its single-request baseline."""

import msgspec

from orchestrator.results.bottleneck.analysis import analyse_series
from orchestrator.results.bottleneck.summary import Window
from orchestrator.results.store.series import SeriesFolder
from tests.support.runs import point_with

WINDOW = Window(100, 110)
_COUNTERS = (
    "retractions",
    "drafts",
    "accepted",
    "failed_transfers",
    "ecc_errors",
    "retransmissions",
)


def worker(name, timers=None, alone=None, rank="", requests=100, **figures):
    """`timers` and `alone` have the seconds of one request. A counter rises by its figure."""
    rows = []
    for time in range(100, 113):
        done = min(time - 100, 10) / 10
        row = {key: value * (done if key in _COUNTERS else 1) for key, value in figures.items()}
        for timer, seconds in (timers or {}).items():
            solo = time == 112 and timer in (alone or {})
            row[f"{timer}_count"] = done * requests + solo
            row[f"{timer}_seconds"] = done * requests * seconds + (alone[timer] if solo else 0)
        names = {"process": name, "role": name.partition("-")[0], "rank": rank}
        rows.append({"time": time} | names | row)
    return rows


def gpu(role, number, times=range(99, 113), **figures):
    names = {"process": f"{role}-0", "role": role, "host": f"{role}-host", "gpu": number}
    return [
        {"time": time} | names | {k: v(time) if callable(v) else v for k, v in figures.items()}
        for time in times
    ]


def observed(folder, *units, ttft=1.0, e2el=2.0, solo=(0.1, 10), plan=None, unheard=(), **keys):
    """Gives the point. Times are in seconds, but `solo` is a TTFT and then a TPOT in ms."""
    series = SeriesFolder(folder)
    series.clear()
    for row in sorted((row for rows in units for row in rows), key=lambda row: row["time"]):
        series.append("gpus" if "gpu" in row else "nics" if "device" in row else "servers", [row])
    figures = {"mean_ttft_ms": 1000 * ttft, "mean_e2el_ms": 1000 * e2el, "mean_tpot_ms": 10}
    if solo:
        times = {"ttft_ms": 1000 * solo[0], "e2el_ms": 1000 * solo[0] + 300, "tpot_ms": solo[1]}
        figures["solo"] = {"start": 111.1, "end": 111.9} | times
    figures |= {"request_throughput": 10, "completed": 100, "duration": WINDOW.seconds}
    point = point_with(**figures | keys)
    return msgspec.structs.replace(
        point, **analyse_series(point, plan, series, WINDOW, list(unheard))
    )
