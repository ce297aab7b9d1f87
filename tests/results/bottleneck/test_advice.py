"""Each `--set` in a verdict's advice is applied. It must compile, and move what it is meant to."""

import re

import pytest

from tests.support.models import LLAMA_70B, sized
from tests.support.observed import observed, worker
from tests.support.plans import HEADLINE, TRTLLM, plan_of

LAYOUTS = [
    HEADLINE,
    "dsr1-fp8-h200",
    "dsv4-pro-atom",
    "kimi-k2.5-vllm-disagg",
    "smollm2-cpu-disagg",
    "smollm2-cpu-vllm",
    TRTLLM,
]
CACHES = [
    *[(engine, "name=uncapped", True) for engine in ("sglang", "vllm", "trtllm", "atom")],
    ("sglang", "limits.max_total_tokens=9000000", True),  # This is more than the memory holds.
    ("sglang", "limits.max_total_tokens=50000", False),
    ("vllm", "flags.num-gpu-blocks-override=3000", False),
    ("vllm", "flags.kv-cache-memory-bytes=4G", False),
    ("trtllm", "config.kv_cache_config.max_tokens=50000", False),
]


def verdict_of(folder, plan, *, at_prefill=0.1, in_generator=1.9, **gauges):
    role = plan.groups[-1].role
    units = [worker("prefill-0", {"request": at_prefill})] if role == "decode" else []
    timers = {"request": in_generator, "queue": 0.9 if gauges.get("waiting") else 0}
    units.append(worker(f"{role}-0", timers, **gauges))
    return observed(folder, *units, plan=plan).bottleneck


def changes_in(advice):
    return re.findall(r"--set ([\w.-]+=\w+)", advice)


@pytest.mark.parametrize(
    ("topology", "is_stated"),
    # The headline's other limits are computed from this one, so it must be stated there.
    [*((name, True) for name in LAYOUTS), *((name, False) for name in LAYOUTS[1:])],
)
def test_a_higher_request_limit_lets_each_rank_run_its_queue(tmp_path, topology, is_stated):
    launch = [] if is_stated else ["limits.max_running_requests=null"]
    plan = plan_of(*launch, topology=topology)
    running = plan.groups[-1].requests_per_rank or 128
    verdict = verdict_of(tmp_path, plan, running=running, waiting=running, kv_usage=0.1)
    assert verdict.cause == "request-limit"
    limit, workers = changes_in(verdict.advice)
    assert plan_of(*launch, limit, topology=topology).groups[-1].requests_per_rank == 2 * running
    assert plan_of(workers, topology=topology).groups[-1].workers == plan.groups[-1].workers + 1


@pytest.mark.parametrize(("engine", "setting", "fp8_helps"), CACHES)
def test_each_remedy_for_a_full_cache_holds_more_requests(tmp_path, engine, setting, fp8_helps):
    def planned(*changes):
        return sized(
            LLAMA_70B, "TP4", "limits.context_length=9000", setting, *changes, engine=engine
        )

    verdict = verdict_of(tmp_path, planned(), running=4, waiting=9, kv_usage=1)
    assert (verdict.cause, "FP8" in verdict.advice) == ("kv-full", fp8_helps)
    before = planned().groups[0].fit.requests
    first, second = changes_in(verdict.advice)
    for change in (first, second):
        assert planned(change).groups[0].fit.requests > 1.9 * before, change


def test_a_cap_is_found_although_the_model_is_not_known(tmp_path):
    plan = plan_of("model_config=null", topology="smollm2-cpu-disagg")
    verdict = verdict_of(tmp_path, plan, running=4, waiting=4, kv_usage=1)
    assert changes_in(verdict.advice)[0] == "decode.limits.max_total_tokens=16384"


def test_a_cache_and_a_limit_that_are_both_reached_are_both_raised(tmp_path):
    plan = plan_of(topology="smollm2-cpu-disagg")
    verdict = verdict_of(tmp_path, plan, running=16, waiting=16, kv_usage=1)
    decode = plan_of(*changes_in(verdict.advice)[:2], topology="smollm2-cpu-disagg").groups[-1]
    assert (decode.fit.kv_tokens, decode.requests_per_rank) == (16384, 32)


@pytest.mark.parametrize("topology", LAYOUTS)
def test_the_advice_for_a_slow_front_end_adds_one_where_there_can_be_another(tmp_path, topology):
    plan = plan_of(topology=topology)
    verdict = verdict_of(tmp_path, plan, in_generator=1, running=10)
    assert verdict.cause == "front-end"
    if topology == "kimi-k2.5-vllm-disagg":  # MoRI-IO's workers join only one router.
        assert changes_in(verdict.advice) == []
    else:
        changed = plan_of(*changes_in(verdict.advice), topology=topology)
        assert len(changed.routers or changed.workers) > len(plan.routers)
        assert len(changed.processes) > len(plan.processes)


def test_the_advice_for_prefill_adds_a_prefill_worker(tmp_path):
    verdict = verdict_of(tmp_path, plan_of(), at_prefill=1, in_generator=1, running=10)
    prefill = plan_of(*changes_in(verdict.advice)).groups[0]
    assert (verdict.stage, prefill.workers) == ("prefill", plan_of().groups[0].workers + 1)


def test_the_advice_for_trtllm_without_metrics_turns_them_on(tmp_path):
    point = observed(tmp_path, plan=plan_of(topology=TRTLLM), unheard=["decode-0 (HTTP 404)"])
    changed = plan_of(*changes_in(point.bottleneck.advice), topology=TRTLLM)
    assert [group.config["return_perf_metrics"] for group in changed.groups] == [True, True]
