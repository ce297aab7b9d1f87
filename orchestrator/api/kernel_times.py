"""Reads profiler traces."""

from pathlib import Path
from typing import NamedTuple

from orchestrator.api.arguments import AnyPath
from orchestrator.results.kernels import (
    Kernel,
    Trace,
    kernel_changes,
    read_trace,
    step_count_warning,
)
from orchestrator.spec.diagnostics import InputError


class KernelTimes(NamedTuple):
    traces: list[Trace]
    kernels: list[Kernel]  # With two traces, each also has its change.
    notes: list[str]


def kernels(a: AnyPath, b: AnyPath | None = None) -> KernelTimes:
    """Gives the time of each kernel in one trace, or its change from one trace to another."""
    first = read_trace(Path(a))
    if b is None:
        return KernelTimes([first], first.kernels, [])
    second = read_trace(Path(b))
    if (first.device, first.simulated) != (second.device, second.simulated):
        message = "one trace is of a CPU or the simulator, and the other is not"
        raise InputError.of("unlike-runs", message, "Name two traces of one kind.")
    found = kernel_changes(first, second)
    return KernelTimes([first, second], [*found], list(filter(None, [step_count_warning(found)])))
