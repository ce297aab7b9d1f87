"""The frozen types of what was measured. They are stored, so a new field needs a default."""

from orchestrator.results.schema.point import Point
from orchestrator.results.schema.records import Accuracy, RunRecord, SuiteRecord
from orchestrator.results.verdict import Reason

__all__ = ["Accuracy", "Point", "Reason", "RunRecord", "SuiteRecord"]
