"""What watches a point while it is measured, and adds evidence to it.

To add an observer, extend `Observer`. List it here if it suits every workload, or else in the
`observers` of those that it suits.
"""

from orchestrator.bench.observers.base import Evidence, Observer, Stage
from orchestrator.bench.observers.canary import CanaryObserver
from orchestrator.bench.observers.layout import LayoutLabel
from orchestrator.bench.observers.profile import Profile
from orchestrator.bench.observers.requests import RequestLog
from orchestrator.bench.observers.telemetry import Telemetry
from orchestrator.bench.observers.transfer import TransferProof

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
