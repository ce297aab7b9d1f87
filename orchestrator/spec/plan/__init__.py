"""The plan, which is the compiler's output, and the frozen types that it is made of.

Start at `model.py`. Plans are stored with deployments and runs, so a field must keep its name, and
a new field needs a default.
"""

from orchestrator.spec.plan.model import Group, Model, Plan, Probe, Process, ProcessRole, Worker
from orchestrator.spec.plan.settings import Key, Kind, Overridden, Setting, Value, show_value

__all__ = [
    "Group",
    "Key",
    "Kind",
    "Model",
    "Overridden",
    "Plan",
    "Probe",
    "Process",
    "ProcessRole",
    "Setting",
    "Value",
    "Worker",
    "show_value",
]
