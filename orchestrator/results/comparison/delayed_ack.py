"""The bias of points of method 1: a router could hold their first chunk for 40 ms."""

from orchestrator.results import Point, RunRecord

HELD_MS = 40
WARNING = (
    f"was measured by an older orch, whose TTFT through a router is biased: up to {HELD_MS} ms too "
    "high, and its TPOT too low to match. Measure it again before you trust a change in latency"
)
_LEAST_FRACTION = 0.01  # removing the bias leaves at least this share of a figure


def affects(run: RunRecord, point: Point) -> bool:
    """Whether the point predates the mend, and did or may have gone through a router."""
    return point.method < 2 and bool(run.plan is None or run.plan.router)


def removed(run: RunRecord, point: Point, metric: str, value: float) -> float:
    """What the figure would have been, had the bias been at its worst."""
    if not affects(run, point):
        return value
    if "_ttft_" in metric:
        return max(value - HELD_MS, value * _LEAST_FRACTION)
    tokens = (point.total_output_tokens or 0) / max(point.completed, 1) or point.osl
    step_ms = HELD_MS / max(tokens - 1, 1)
    if "_tpot_" in metric or "_itl_" in metric:
        return float(value + step_ms)
    return float(1000 / (1000 / value + step_ms)) if "interactivity" in metric else value
