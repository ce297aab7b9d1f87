"""Puts each kind of bottleneck into words: the figures that show it, and what to try."""

import math
from collections.abc import Callable, Mapping

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.engines.base import Engine
from orchestrator.adapters.frontends import frontend_of
from orchestrator.results.bottleneck.roles import FULL_CACHE, Queue, Role
from orchestrator.results.bottleneck.summary import LEAST_SAMPLES
from orchestrator.results.bottleneck.timings import Blame, Passage
from orchestrator.results.schema.telemetry import STAGE_NAMES, Bottleneck, Stage
from orchestrator.spec.plan import Group, Plan

Shares = dict[str, float]

_SLOWER = 1.05  # A smaller difference is not worth a sentence.
_LONGER_POINT = "Raise --num-prompts."
_GENERATORS: Mapping[str, Stage] = {"decode": "decode", "server": "server"}


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.01 else f"{1000 * seconds:.1f} ms"


def _first_token(loaded: Passage, alone: Passage | None) -> str:
    usual = f", against {duration(alone.ttft)} alone" if alone and not loaded.is_alone else ""
    return f"The mean TTFT is {duration(loaded.ttft)}{usual}"


def of_prefill(blame: Blame, shares: Shares) -> Bottleneck:
    lost = f"{duration(blame.costs['prefill'])} of it is lost at prefill"
    evidence = f"It is short of compute. {_first_token(blame.loaded, blame.alone)}, and {lost}."
    remedy = for_compute(blame.loaded.prefill)
    return Bottleneck("prefill", "compute", evidence, remedy, shares)


def of_room(blame: Blame, shares: Shares) -> Bottleneck:
    queue = blame.loaded.queue
    cause = queue.obstacle or "queue"
    waited = f"A request waits {duration(blame.costs['room'])} for room."
    if blame.costs["room"] < blame.costs["steps"] and queue.evicts_often:
        waited = "Running requests are evicted, and must be computed again."
    if cause == "kv-full":
        evidence = f"Its KV cache is full{_counts(queue)}{_usage_of_a_full_cache(queue)}. {waited}"
        remedy = for_full_cache(queue)
    elif cause == "request-limit":
        usage = "" if queue.kv_usage is None else f", with {queue.kv_usage:.0%} of its cache in use"
        evidence = f"It runs as many requests as it may{_counts(queue)}{usage}. {waited}"
        remedy = for_request_limit(queue)
    else:
        evidence = f"{waited} Its metrics do not show whether the cache or a limit is the cause."
        remedy = for_compute(queue.role)
    return Bottleneck(_GENERATORS[queue.role.name], cause, evidence, remedy, shares)


def _counts(queue: Queue) -> str:
    if not queue.occupancy:
        return ""
    running, waiting = queue.running_while_full, round(queue.occupancy.waiting)
    run = "1 request runs" if running == 1 else f"{running} requests run"
    wait = "1 waits" if waiting == 1 else f"{waiting} wait"
    where = " on a rank" if queue.role.ranks > 1 else ""
    return f": {run} and {wait}{where}"


def _usage_of_a_full_cache(queue: Queue) -> str:
    if not queue.kv_usage:
        return ""
    if queue.role.has_lagging_gauges and queue.kv_usage < FULL_CACHE:
        return f", with {queue.kv_usage:.0%} in use and more set aside for the answers"
    return f", with {queue.kv_usage:.0%} in use"


def of_steps(blame: Blame, shares: Shares) -> Bottleneck:
    loaded, alone, role = blame.loaded, blame.alone, blame.loaded.generator
    said = ["It is short of compute."]
    if role.name == "server" and alone and loaded.ttft > _SLOWER * alone.ttft:
        said.append(f"{_first_token(loaded, alone)}.")
    if role.name == "server" and (loaded.generator_queue or 0) > loaded.ttft / 4:
        said.append(f"A request queues for {duration(loaded.generator_queue or 0)}.")
    if alone and alone.tpot and loaded.tpot and loaded.tpot > _SLOWER * alone.tpot:
        running = role.running or 0
        batch = f"With {running:.0f} requests running" if running >= 1.5 else "Under load"
        steps = f"{duration(loaded.tpot)}, against {duration(alone.tpot)} alone"
        said.append(f"{batch}, a token takes {steps}.")
    evidence = " ".join(said)
    return Bottleneck(_GENERATORS[role.name], "compute", evidence, for_compute(role), shares)


def of_transfer(blame: Blame, shares: Shares) -> Bottleneck:
    evidence = (
        f"Moving a request's KV cache takes {duration(blame.costs['transfer'])} of its "
        f"{duration(blame.loaded.whole)}."
    )
    remedy = (
        "Check rdma_devices with `orch doctor`, and that the transfer has not fallen back to TCP."
    )
    return Bottleneck("transfer", "slow-transfer", evidence, remedy, shares)


def of_router(blame: Blame, shares: Shares) -> Bottleneck:
    evidence = (
        f"A request is in no worker for {duration(blame.loaded.outside or 0)} of its "
        f"{duration(blame.loaded.whole)}: it is in the front end, or on its way to a worker."
    )
    remedy = for_front_end(blame.loaded.generator)
    return Bottleneck("router", "front-end", evidence, remedy, shares)


OF_STAGE: Mapping[str, Callable[[Blame, Shares], Bottleneck]] = {
    "prefill": of_prefill,
    "transfer": of_transfer,
    "router": of_router,
}


def of_client(why: str) -> Bottleneck:
    evidence = f"The load generator did not keep up: {why.partition(':')[0]}."
    return Bottleneck("client", "client-cpu", evidence, "Try more --processes, or --client-host.")


def of_nothing(blame: Blame, shares: Shares, *, keeps_up: bool) -> Bottleneck:
    takes = f"A request takes {duration(blame.loaded.whole)}"
    if blame.loaded.is_alone:
        evidence = f"{takes}. Only one was in flight at a time, so none waited for another."
    else:
        evidence = f"{takes}, against {duration(blame.loaded.whole - (blame.lost or 0))} alone."
    remedy = f"Try a higher {'rate' if keeps_up else 'concurrency'}."
    return Bottleneck("none", "unsaturated", evidence, remedy, shares)


def of_short_point(seconds: float, shares: Shares) -> Bottleneck:
    evidence = f"The point lasted {duration(seconds)}, which gave too few samples to name a stage."
    return Bottleneck("unknown", "undecided", evidence, _LONGER_POINT, shares)


def of_a_tie(first: str, second: str, shares: Shares) -> Bottleneck:
    a, b = (f"{shares[name]:.0%} to {STAGE_NAMES[name]}" for name in (first, second))
    evidence = f"A request loses about as much of its time in two places: {a}, and {b}."
    return Bottleneck("unknown", "balanced", evidence, "Try each in turn.", shares)


def of_unexplained(blame: Blame, share: float, shares: Shares) -> Bottleneck:
    evidence = f"A request loses {share:.0%} of its time where no worker's metrics account for it."
    generator = blame.loaded.generator
    remedy = "" if generator.group else CHECK_THE_ROLES
    if all(unit.samples < LEAST_SAMPLES for unit in generator.units):
        remedy = f"The point was too short to sample its queues. {_LONGER_POINT}"
    return Bottleneck("unknown", "unexplained", evidence, remedy, shares)


def of_no_evidence(
    unheard: list[str], missing_roles: list[str], plan: Plan | None, *, is_buffered: bool
) -> Bottleneck:
    if unheard:
        more = f", or from {len(unheard) - 2} more" if unheard[2:] else ""
        evidence = f"No metrics came from {', or from '.join(unheard[:2])}{more}."
        return Bottleneck("unknown", "no-metrics", evidence, for_no_metrics(plan))
    if missing_roles:
        evidence = f"No queue decides it, and there are no metrics of {' or '.join(missing_roles)}."
        return Bottleneck("unknown", "no-metrics", evidence, "Give --metrics for every worker.")
    if is_buffered:
        evidence = "No queue decides it, and the stream was buffered, which hides the steps."
        return Bottleneck("unknown", "undecided", evidence, "Try a longer --osl.")
    evidence = "No queue decides it, and the load could not be set against a lone request."
    return Bottleneck("unknown", "undecided", evidence)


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
        fp8_cache = f"--set {engine.sizer.fp8_cache_override()}"
        return f"Try {_another_worker(role)}, or an FP8 cache: {fp8_cache}."
    return f"Try {_another_worker(role)}, or a larger cache."


def for_front_end(generator: Role) -> str:
    plan = generator.plan
    if not plan:
        return f"{CHECK_THE_ROLES} If so, try more front ends."
    if not plan.routers:  # The worker's own HTTP server is the front end.
        return f"Try more CPU for the worker's HTTP server, or {_another_worker(generator)}."
    if not frontend_of(plan).supports_replicas(plan):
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
