"""The reasons that a point's own figures give for its verdict."""

import pytest

from orchestrator.results.verdict import (
    judge_cache,
    judge_client,
    judge_input,
    judge_requests,
    judge_traffic,
    with_verdict,
)
from tests.support.runs import point_with

CLIENT = {
    "processes": 1,
    "cpu_seconds": 30,
    "mean_lag_ms": 1,
    "max_lag_ms": 200,
    "busiest_core": 0.5,
}
SOUND = {
    "failed": 0, "failures": {}, "num_prompts": 1000, "completed": 1000, "request_rate": "inf",
    "peak_concurrency": 100, "peak_streaming": 90, "max_concurrency": 100, "mean_ttft_ms": 500,
    "mean_tpot_ms": 10, "duration": 60, "resent": 0, "blank": 0, "clumped": 0, "unmeasured": [],
    "client": CLIENT,
}  # fmt: skip
RATE = {"request_rate": 5, "sustained": True, "mean_wait_ms": 30}
LATE = {"client": CLIENT | {"mean_lag_ms": 80}}


@pytest.mark.parametrize(
    ("changes", "simulated", "verdict", "said"),
    [
        ({}, False, "valid", None),
        ({"failed": 10, "failures": {"stall": 10}}, False, "valid", "10 x stall (why)"),
        ({"failed": 11, "failures": {"stall": 11}}, False, "invalid", "11 of 1000"),
        ({"peak_concurrency": 90}, False, "invalid", "never reached"),
        (RATE | {"peak_concurrency": 9}, False, "valid", None),
        (RATE, False, "valid", "waited 30 ms on average to be sent"),
        (RATE | {"mean_wait_ms": 0.2}, False, "valid", None),
        (LATE, False, "invalid", "saturated"),
        (LATE, True, "valid", "saturated"),
        ({"client": CLIENT | {"busiest_core": 0.99}}, False, "invalid", "99% of a core"),
        ({"client": CLIENT | {"max_lag_ms": 5000}}, True, "invalid", "was paused for 5.0 s"),
        ({"client": CLIENT | {"max_lag_ms": 5000}, "duration": 3600}, False, "valid", None),
        ({"resent": 3}, False, "valid", "3 of 1000 requests were sent again"),
        ({"clumped": 100}, False, "valid", "100 of 1000 answers arrived all at once"),
        ({"held": 900}, False, "valid", "900 of 1000 answers were held back at their start"),
        ({"peak_streaming": 39}, False, "valid", "at most 39 of the 100"),
    ],
)
def test_verdicts(changes, simulated, verdict, said):
    point = point_with(**SOUND | changes, simulated=simulated)
    reasons = [
        *judge_requests(point, {"stall": "why"}),
        *judge_traffic(point),
        *judge_client(point),
    ]
    found = with_verdict(point, reasons)
    sentences = found.reasons + found.notes
    assert found.verdict == verdict
    assert len(found.reason_codes) == len(found.reasons)
    assert said in sentences[0] if said else sentences == []


def effects_and_codes(reasons):
    return [(reason.effect, reason.code) for reason in reasons]


@pytest.mark.parametrize(
    ("extra", "template", "expected"),
    [
        (22, 0, []),
        (-22, 0, []),
        (23, 0, [("invalid", "input-differs")]),
        (-23, 0, [("invalid", "input-differs")]),
        (40, 40, [("note", "server-template")]),
        (0, 40, [("invalid", "input-differs")]),
        (None, 0, [("note", "input-uncounted")]),
    ],
)
def test_the_servers_count_of_the_input_may_be_off_by_2_percent_and_2_tokens_either_way(
    extra, template, expected
):
    point = point_with(requested={"mean_input": 1000}, mean_extra_input=extra)
    assert effects_and_codes(judge_input(point, template)) == expected


@pytest.mark.parametrize(
    ("cached", "is_flushed", "is_reused", "expected"),
    [
        (152, True, False, []),
        (153, True, False, [("invalid", "cache-hits")]),
        (0, True, True, []),
        (900, True, True, [("invalid", "cache-hits")]),
        (0, False, True, [("unverified", "prompts-reused")]),
        (900, False, True, [("unverified", "prompts-reused")]),
        (0, False, False, [("note", "not-flushed")]),
        (900, False, False, [("invalid", "cache-hits"), ("note", "not-flushed")]),
    ],
)
def test_the_cache_may_serve_the_shared_prefix_and_5_percent_of_the_input(
    cached, is_flushed, is_reused, expected
):
    point = point_with(achieved={"mean_input": 1000}, mean_cached_input=cached)
    reasons = judge_cache(
        point, 100, is_flushed=is_flushed, is_reused=is_reused, are_prompts_new=not is_reused
    )
    assert effects_and_codes(reasons) == expected
