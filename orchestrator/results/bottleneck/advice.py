"""Says which setting to change for each bottleneck. A `--set` is given only for orch's own plan."""

import math

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.engines.base import Engine
from orchestrator.adapters.frontends import frontend_of
from orchestrator.results.bottleneck.obstacle import Queue
from orchestrator.results.bottleneck.role import Role
from orchestrator.spec.plan import Group, Plan

CHECK_THE_ROLES = "Check that --metrics names every worker, under its true role."
_NARROW_FORMATS = ("FP8", "NVFP4")


def for_compute(role: Role) -> str:
    return f"Try {_another_worker(role)}."


def for_request_limit(queue: Queue) -> str:
    return f"Try {_higher_limit(queue)}, or {_another_worker(queue.role)}."


def for_full_cache(queue: Queue) -> str:
    role = queue.role
    if not (role.plan and role.group):
        return f"Try {_another_worker(role)}, or a larger cache."
    engine = _engine_of(role.plan)
    caps = engine.cache_caps(role.group) if _may_be_capped(role.group) else []
    if caps:
        factor = _factor_to_hold_all(queue)
        changes = [f"--set {role.name}.{cap.key}={cap.value * factor}" for cap in caps]
        if queue.limit and queue.is_at_its_limit:
            changes.append(_higher_limit(queue))
        return f"Try {' '.join(changes)} if memory allows, or {_another_worker(role)}."
    fit = role.group.fit
    if engine.sizer and role.plan.uses_gpus and fit and fit.kv_format not in _NARROW_FORMATS:
        fp8_cache = f"--set {engine.sizer.fp8_cache_change()}"
        return f"Try {_another_worker(role)}, or an FP8 cache: {fp8_cache}."
    return f"Try {_another_worker(role)}, or a larger cache."


def for_front_end(generator: Role) -> str:
    plan = generator.plan
    if not plan:
        return f"{CHECK_THE_ROLES} If so, try more front ends."
    if not plan.routers:  # The worker's own HTTP server is the front end.
        return f"Try more CPU for the worker's HTTP server, or {_another_worker(generator)}."
    if not frontend_of(plan).takes_replicas(plan):
        return "Try more CPU for it."
    return f"Try --set router.replicas={len(plan.routers) + 1}, or more CPU for it."


def for_no_metrics(plan: Plan | None) -> str:
    own_advice = _engine_of(plan).metrics_advice if plan else ""
    return own_advice or "docs/observing.md says what each engine needs."


def _another_worker(role: Role) -> str:
    if role.group:
        return f"--set {role.name}.workers={role.group.workers + 1}"
    return "another worker" if role.name == "server" else f"another {role.name} worker"


def _higher_limit(queue: Queue) -> str:
    role = queue.role
    if not (role.plan and role.group):
        return "a higher --max-running-requests (SGLang) or --max-num-seqs (vLLM)"
    # With no limit in the plan, the engine's default was the limit, and the peak shows it.
    per_rank = math.ceil(queue.limit or queue.peak) * _factor_to_hold_all(queue)
    limit = _engine_of(role.plan).request_limit_for(role.group, per_rank)
    return f"--set {role.name}.limits.max_running_requests={limit}"


def _engine_of(plan: Plan) -> Engine:
    return engine_for(plan.engine, plan.engine_version)


def _factor_to_hold_all(queue: Queue) -> int:
    """Returns the power of two by which a rank must grow to run its waiting requests too."""
    seen = queue.occupancy
    running = queue.running_while_full
    growth = 1 + round(seen.waiting) / running if seen and running else 2
    return 1 << max(math.ceil(math.log2(growth)), 1)


def _may_be_capped(group: Group) -> bool:
    """A cap has no effect if it is above what the memory holds. The estimate then has a range."""
    fit = group.fit
    if not (fit and fit.kv_tokens and fit.kv_tokens_range):
        return True
    return fit.kv_tokens >= fit.kv_tokens_range[1]
