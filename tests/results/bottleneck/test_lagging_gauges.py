"""SGLang's gauges leave new requests out and go stale, and samples are unevenly spread."""

import pytest

from orchestrator import api
from orchestrator.results.bottleneck.analysis import analyse_series
from orchestrator.results.bottleneck.summary import Window
from orchestrator.results.store.run_folder import RunFolder
from tests.support.observed import observed, worker
from tests.support.plans import plan_of
from tests.support.system import ROOT

RECORDINGS = ROOT.parent / "shared" / "cases" / "sglang-cpu"
needs_recordings = pytest.mark.skipif(not RECORDINGS.exists(), reason="needs the shared cases")
REQUEST_LIMIT_RUNS = ("default", "equal-lengths", "no-warmup", "no-warmup-again", "short-answers")

# At 10 requests a second, these timers mean that 8 requests run and 16 wait.
AT_A_LIMIT_OF_8 = {"request": 2.4, "first_token": 1.65, "queue": 1.6, "forward": 0.05}
TIMES = {"ttft": 1.65, "e2el": 2.4, "solo": (0.05, 4), "peak_streaming": 8}


def server_plan(*changes):
    return plan_of("limits.max_running_requests=8", *changes, topology="dsr1-fp8-h200")


def judged_again(folder, *, with_plan=True):
    run = api.load_run(folder)
    (point,) = run.points
    window = Window(point.series_start, point.series_start + point.duration)
    series = RunFolder(folder).series(point.name)
    return analyse_series(point, run.plan if with_plan else None, series, window, [])


@needs_recordings
@pytest.mark.parametrize("name", REQUEST_LIMIT_RUNS)
def test_the_recordings_of_a_request_limit(name):
    folder = RECORDINGS / "request-limit" / name
    own, foreign = judged_again(folder), judged_again(folder, with_plan=False)
    for verdict in (own["bottleneck"], foreign["bottleneck"]):
        assert (verdict.stage, verdict.cause) == ("server", "request-limit")
        assert "8 requests run" in verdict.evidence
    assert own["bottleneck"].advice.startswith("Try --set server.limits.max_running_requests=32,")
    assert "--max-running-requests" in foreign["bottleneck"].advice
    assert 7.2 < own["roles"]["server"].running <= 8


@needs_recordings
def test_the_recordings_of_a_capped_cache_of_one_stream_and_of_a_full_batch_with_no_queue():
    full = judged_again(RECORDINGS / "kv-full")["bottleneck"]
    assert (full.cause, "FP8" in full.advice) == ("kv-full", False)
    assert "--set server.limits.max_total_tokens=8000" in full.advice
    one, eight = (judged_again(RECORDINGS / f"against-bench-serving/orch-{n}") for n in (1, 8))
    assert (one["bottleneck"].cause, eight["bottleneck"].cause) == ("unsaturated", "compute")


@pytest.mark.parametrize("gauge", [7, 4, 0])
@pytest.mark.parametrize("has_plan", [True, False])
def test_a_gauge_that_omits_new_requests_does_not_hide_the_limit(tmp_path, gauge, has_plan):
    server = worker(
        "server-0", AT_A_LIMIT_OF_8, running=gauge, waiting=16, unadmitted=0, kv_usage=0.1
    )
    point = observed(tmp_path, server, plan=server_plan() if has_plan else None, **TIMES)
    assert point.bottleneck.cause == "request-limit"
    assert "8 requests run and 16 wait" in point.bottleneck.evidence
    assert point.roles["server"].running == 8


@pytest.mark.parametrize(("tokens", "cause"), [(100_000, "request-limit"), (9000, "kv-full")])
def test_gauges_that_were_never_set_are_neither_believed_nor_shown(tmp_path, tokens, cause):
    """With --decode-log-interval 1000, a whole point may pass with the gauges of an idle worker."""
    stale = {"running": 0, "waiting": 0, "unadmitted": 0, "kv_usage": 0, "logged_throughput": 0}
    timers = {"request": 2.4, "first_token": 1.6, "kv_wait": 0.01}
    timers |= {"queue": 1.55, "admission": 0} if cause == "request-limit" else {"admission": 1.55}
    decode = worker("decode-0", timers, kv_tokens=tokens, **stale)
    prefill = worker("prefill-0", {"request": 0.05})
    lengths = {"mean_input": 500, "mean_output": 500}
    point = observed(tmp_path, prefill, decode, requested=lengths, **TIMES)
    assert (point.bottleneck.stage, point.bottleneck.cause) == ("decode", cause)
    load = point.roles["decode"]
    assert (load.running, load.waiting, load.kv_usage) == (8, 15.5, None)


@pytest.mark.parametrize(("limit", "cause"), [(64, "kv-full"), (8, "request-limit")])
def test_room_kept_for_long_answers_fills_the_cache_unless_the_limit_is_reached(
    tmp_path, limit, cause
):
    gauges = {"running": 8, "waiting": 16, "unadmitted": 0, "kv_usage": 0.45, "kv_tokens": 9000}
    server = worker("server-0", AT_A_LIMIT_OF_8, **gauges)
    plan = server_plan(f"limits.max_running_requests={limit}")
    lengths = {"mean_input": 20, "mean_output": 1000}
    point = observed(tmp_path, server, plan=plan, requested=lengths, **TIMES)
    assert point.bottleneck.cause == cause


@pytest.mark.parametrize(
    ("tokens", "has_plan", "cause"),
    [(5000, True, "kv-full"), (5000, False, "queue"), (500_000, False, "request-limit")],
)
def test_what_sglangs_decode_reserves_is_not_taken_for_a_limit(tmp_path, tokens, has_plan, cause):
    timers = {"request": 2.4, "first_token": 1.6, "kv_wait": 0.01, "admission": 1.55}
    decode = worker("decode-0", timers, running=8, unadmitted=15, kv_usage=0.1, kv_tokens=tokens)
    prefill = worker("prefill-0", {"request": 0.05})
    plan = plan_of("limits.max_running_requests=null", topology="smollm2-cpu-disagg")
    keys = TIMES | {"requested": {"mean_input": 32, "mean_output": 32}}
    point = observed(tmp_path, prefill, decode, plan=plan if has_plan else None, **keys)
    assert point.bottleneck.cause == cause


def test_vllms_decode_calls_requests_deferred_whose_kv_has_long_arrived(tmp_path):
    timers = {"request": 2.35, "queue": 1.6, "transfer": 0.05}
    decode = worker("decode-0", timers, running=8, waiting=0, awaiting_kv=16, kv_usage=0.1)
    point = observed(tmp_path, worker("prefill-0", {"request": 0.05}), decode, **TIMES)
    assert (point.bottleneck.cause, point.roles["decode"].waiting) == ("request-limit", 15.5)


def test_a_queue_that_the_free_slots_could_hold_is_not_the_limits_fault(tmp_path):
    timers = {"request": 0.8, "first_token": 0.4, "queue": 0.25, "forward": 0.15}
    server = worker("server-0", timers, running=3, waiting=4, unadmitted=0, kv_usage=0.1)
    times = TIMES | {"ttft": 0.4, "e2el": 0.8}
    assert observed(tmp_path, server, plan=server_plan(), **times).bottleneck.cause == "compute"


@pytest.mark.parametrize(("prompt", "cause"), [(8000, "compute"), (100, "request-limit")])
def test_prompts_that_fill_each_step_also_keep_vllms_running_count_level(tmp_path, prompt, cause):
    timers = AT_A_LIMIT_OF_8 | {"forward": 0.15}
    server = worker("server-0", timers, running=8, waiting=16, kv_usage=0.1)
    lengths = {"mean_input": prompt, "mean_output": 64}
    assert observed(tmp_path, server, requested=lengths, **TIMES).bottleneck.cause == cause


def test_the_many_samples_of_the_start_weigh_no_more_than_their_time(tmp_path):
    steady = worker("server-0", AT_A_LIMIT_OF_8, running=8, waiting=16, kv_usage=0.95)
    start = {"running": 1, "kv_usage": 0.1, "accept_length": 1}
    for row in steady:
        row["accept_length"] = 3
    rush = [steady[0] | start | {"time": 100 + n / 100} for n in range(1, 20)]
    point = observed(tmp_path, steady, rush, **TIMES)
    assert point.bottleneck.cause == "kv-full"
    assert point.roles["server"].accept_length == pytest.approx(2.9, abs=0.05)


def test_one_stream_is_not_compared_with_itself(tmp_path):
    server = worker("server-0", {"request": 2}, running=1)
    verdict = observed(tmp_path, server, solo=None, peak_concurrency=1).bottleneck
    assert (verdict.cause, "against" in verdict.evidence) == ("unsaturated", False)


@pytest.mark.parametrize(
    ("seconds", "at_prefill", "in_decode", "verdict"),
    [
        (0.7, 0.5, 0.95, ("unknown", "undecided")),  # The front end's share is the larger.
        (10, 0.5, 0.95, ("unknown", "balanced")),
        (0.7, 0.7, 1.1, ("unknown", "undecided")),  # Prefill's is, but not by much.
        (10, 0.7, 1.1, ("prefill", "compute")),
        (0.7, 1, 1, ("prefill", "compute")),
    ],
)
def test_a_short_point_names_only_a_stage_that_is_far_ahead(
    tmp_path, seconds, at_prefill, in_decode, verdict
):
    prefill = worker("prefill-0", {"request": at_prefill})
    decode = worker("decode-0", {"request": in_decode}, running=10)
    named = observed(tmp_path, prefill, decode, ttft=1.1, duration=seconds).bottleneck
    assert (named.stage, named.cause) == verdict
