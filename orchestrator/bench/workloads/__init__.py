"""The kinds of load that a point can have.

To add one, give it a `Tag` in config/sweep.py, implement `Workload`, and list it here.
"""

from orchestrator.bench.workloads.base import Workload
from orchestrator.bench.workloads.dataset import FromDataset
from orchestrator.bench.workloads.random_prompts import RandomPrompts
from orchestrator.bench.workloads.replay import Replay
from orchestrator.spec.schema.sweep import Sweep, Tag

__all__ = ["Workload", "workload_of"]

_WORKLOADS: dict[Tag, type[Workload]] = {
    Tag.RANDOM: RandomPrompts,
    Tag.DATASET: FromDataset,
    Tag.REPLAY: Replay,
}


def workload_of(sweep: Sweep) -> Workload:
    return _WORKLOADS[sweep.kind](sweep)
