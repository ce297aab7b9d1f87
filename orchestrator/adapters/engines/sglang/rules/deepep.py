"""These rules check DeepEP's buffers. They apply only with DeepEP all-to-all."""

import math
from collections.abc import Iterator

from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.settings import SglangSettings, each_complete_group
from orchestrator.spec.diagnostics import Level
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Draft, Finding, rule

_DEFAULT_CAP, _HIGHEST_CAP = 128, 1024
_CAP, _MODE = names.DEEPEP_DISPATCH_TOKENS, Key("flag", "deepep-mode")


def each_deepep_group(draft: Draft) -> list[SglangSettings]:
    """DeepGEMM's mega MoE does its own dispatch, and replaces the backend that the flag names."""
    named = (w for w in each_complete_group(draft) if w.text(names.A2A_BACKEND) == "deepep")
    return [worker for worker in named if not worker.is_true("SGLANG_OPT_USE_DEEPGEMM_MEGA_MOE")]


@rule("deepep-cap-too-high", "error", "layers/moe/token_dispatcher/deepep.py", each_deepep_group)
def deepep_cap_too_high(worker: SglangSettings) -> Iterator[Finding]:
    """SGLang stops if DeepEP's dispatch tokens are above 1024, in any mode."""
    if (cap := worker.number(_CAP) or 0) > _HIGHEST_CAP:
        message = f"{_CAP} is {cap} on {worker.role}, and SGLang allows {_HIGHEST_CAP}"
        yield Finding(message, f"Give at most {_HIGHEST_CAP}.", worker.origin(_CAP))


@rule("step-above-deepep-cap", "error", "sglang#28914", each_deepep_group)
def step_above_deepep_cap(worker: SglangSettings) -> Iterator[Finding]:
    """In low-latency mode, DeepEP stops on a step with more tokens on a rank than its cap.

    The versions that orch knows are sure to capture a graph of that size. A sweep only may fill a
    step so far.
    """
    if not worker.generates or worker.text(_MODE) == "normal":
        return
    plan, given = worker.draft.plan, worker.number(_CAP)
    cap, sweep = _DEFAULT_CAP if given is None else given, plan.sweep
    share = math.ceil(max(sweep.concurrency, default=0) / worker.group.workers / worker.dp)
    largest = Key("flag", "cuda-graph-max-bs" + ("-decode" if worker.is_v1 else ""))
    graph = max(worker.graph_sizes, default=worker.number(largest) or 0) if worker.has_graphs else 0
    sizes: list[tuple[int, Level | None]] = [
        (graph, None if worker.has_catalog else "warning"),
        (share, "warning"),
    ]
    for size, level in sizes:
        requests = min(size, worker.requests_per_rank)
        # The GPUs of one attention group divide its tokens among them.
        needed = math.ceil(
            requests * worker.draft_tokens * worker.dp / worker.group.shape.stage_gpus
        )
        if needed > cap:
            raising = f", or {worker.set_limit('dispatch_tokens', needed)}"
            yield Finding(
                f"{worker.role} steps {needed} tokens per rank, and {_CAP} is {cap}",
                f"Run fewer requests on each rank{raising if needed <= _HIGHEST_CAP else '.'}",
                worker.origin(_CAP, names.MAX_RUNNING_REQUESTS, worker.graph_key, largest),
                level,
            )
            return
