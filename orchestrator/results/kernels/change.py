"""Where the time went between two traces."""

import statistics
from dataclasses import dataclass

from orchestrator.results.kernels.trace import Kernel, Trace

_SAME_STEPS = (0.9, 1.1)


@dataclass(frozen=True)
class KernelChange(Kernel):
    """`calls` and `total_us` are those of the second trace."""

    calls_before: int
    total_us_before: float
    change_us: float


def changes(a: Trace, b: Trace) -> list[KernelChange]:
    """The largest come first. A kernel that one trace lacks has no calls there."""
    before, after = ({kernel.name: kernel for kernel in trace.kernels} for trace in (a, b))
    found = []
    for name, kernel in (before | after).items():
        absent = Kernel(name, kernel.kind, 0, 0)
        old, new = before.get(name, absent), after.get(name, absent)
        change = round(new.total_us - old.total_us, 3)
        found.append(
            KernelChange(name, new.kind, new.calls, new.total_us, old.calls, old.total_us, change)
        )
    return sorted(found, key=lambda each: -abs(each.change_us))


def unlike_lengths(found: list[KernelChange]) -> str | None:
    """A trace of more steps has more of every kernel, which is no change in speed."""
    ratios = [each.calls / each.calls_before for each in found if each.calls and each.calls_before]
    if not ratios or _SAME_STEPS[0] <= (ratio := statistics.median(ratios)) <= _SAME_STEPS[1]:
        return None
    return f"B calls the same kernels {ratio:.2g} times as often as A, so they may differ in steps"
