"""The observers, which watch a point while it is measured and add evidence to it.

To add one, subclass `Observer` from attempt.py. Its `finish` returns the reasons that bear on the
point's verdict. List the class here if it suits every workload, and otherwise in the `observers`
of the workloads that it suits.
"""

from orchestrator.bench.attempt import Observer
from orchestrator.bench.observers.canary import CanaryCheck
from orchestrator.bench.observers.prompt_tokens import TransferCheck
from orchestrator.bench.observers.telemetry import ProfileCapture, Telemetry

# The order matters. Telemetry times one request on the idle server as it finishes, so the canary
# must have had its answers by then. The observers after Telemetry can read what it sampled.
OBSERVERS: tuple[type[Observer], ...] = (ProfileCapture, CanaryCheck, Telemetry, TransferCheck)
