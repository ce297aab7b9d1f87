"""The frozen types that everything after the compiler speaks.

Plans are stored with deployments and runs, so a new field needs a default.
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
