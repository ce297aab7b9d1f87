"""Keeps each request's times and lengths beside the point."""

from orchestrator.bench.figures import request_records
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer
from orchestrator.results import Point


class RequestLog(Observer):
    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        return Evidence(documents={"requests": {"requests": request_records(measurement)}})
