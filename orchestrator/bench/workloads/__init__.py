"""The kinds of traffic that a point can have: random prompts, a dataset, or a replayed trace.

To add one, give it a `Tag` in spec/schema/sweep.py, subclass `Workload` (or `GeneratedWorkload`,
if orch's own load generator is to send it), and list the class here.
"""

from orchestrator.bench.workloads.base import Workload
from orchestrator.bench.workloads.generated import DatasetWorkload, RandomWorkload
from orchestrator.bench.workloads.replay import ReplayWorkload
from orchestrator.spec.schema.sweep import Sweep, Tag

__all__ = ["Workload", "workload_of"]

_WORKLOADS: dict[Tag, type[Workload]] = {
    Tag.RANDOM: RandomWorkload,
    Tag.DATASET: DatasetWorkload,
    Tag.REPLAY: ReplayWorkload,
}


def workload_of(sweep: Sweep) -> Workload:
    return _WORKLOADS[sweep.kind](sweep)
