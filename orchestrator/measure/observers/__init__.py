"""What watches a point while it is measured, and adds evidence to it.

To add an observer, extend `Observer`. List it here if it suits every workload, or else in the
`observers` of those that it suits.
"""

from orchestrator.measure.observers.base import Evidence, Observer, Stage
from orchestrator.measure.observers.canary import CanaryObserver
from orchestrator.measure.observers.layout import LayoutLabel
from orchestrator.measure.observers.profile import Profile
from orchestrator.measure.observers.requests import RequestLog
from orchestrator.measure.observers.telemetry import Telemetry
from orchestrator.measure.observers.transfer import TransferProof

__all__ = ["OBSERVERS", "Evidence", "Observer", "Stage"]

# Telemetry sends a request as it stops, by when the canary must have had its answers.
# The observers after it can read what it has sampled.
OBSERVERS: tuple[type[Observer], ...] = (
    Profile,
    CanaryObserver,
    Telemetry,
    TransferProof,
    LayoutLabel,
    RequestLog,
)
