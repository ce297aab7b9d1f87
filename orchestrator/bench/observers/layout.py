"""Doubts a point whose workers do not run the layout that its topology names."""

from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer
from orchestrator.results import Point, Reason


class LayoutLabel(Observer):
    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        """Whoever has waived the rule means that layout, and the results are labelled with it."""
        plan = self.attempt.server.plan
        changed = (d for d in plan.diagnostics if d.code == "layout-changed") if plan else ()
        return Evidence([Reason("unverified", found.code, found.message) for found in changed])
