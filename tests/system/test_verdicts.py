"""Each fault of the simulator gives the right verdict."""

import pytest

from tests.support.cli import SHORT
from tests.support.plans import HEADLINE
from tests.support.streams import ScriptedServer

ALONE = f"""
extends: {HEADLINE}
mode: accuracy
prefill:
decode:
server: {{parallel: TP8}}
sweep: {{isl: 32, osl: 400, concurrency: [2, 16], num_prompts: 16, warmups: 0}}
"""


@pytest.fixture
def run(orch):
    orch.write_cluster()
    orch.write("alone.yaml", ALONE)

    def with_fault(fault, *arguments, code, topology="alone.yaml"):
        fault = f"env.ORCH_SIM_FAULT='{fault}'"
        return orch("run", topology, "--sim", "--json", "--set", fault, *arguments, code=code).json[
            "points"
        ]

    return with_fault


def test_sound_text_through_the_router_is_valid_and_the_canary_is_in_no_figure(run):
    sweep = ("--conc", "32", *SHORT, "--endpoint", "chat", "--set", "mode=accuracy")
    (point,) = run("", *sweep, code=0, topology=HEADLINE)
    assert (point["verdict"], point["reasons"], point["caches_flushed"]) == ("valid", [], True)
    assert [found["when"] for found in point["canary"]] == ["before the sweep", *["under load"] * 2]
    assert (point["completed"], point["peak_concurrency"]) == (320, 32)
    assert point["achieved"] == point["requested"]


def test_fake_routing_is_no_doubt_where_it_is_inert(run):
    (point,) = run("", "--conc", "2", *SHORT, code=0, topology=f"{HEADLINE}-tp8")
    assert point["verdict"] == "valid"


def test_garbage_stops_the_sweep_before_any_load(run):
    (point,) = run("garbage", code=3)
    assert (point["verdict"], point["completed"]) == ("invalid", 0)
    assert "canary failed before the sweep" in point["reasons"][0]


def test_without_the_canary_garbage_is_unverified(run):
    assert {point["verdict"] for point in run("garbage", "--no-canary", "--osl", "8", code=0)} == {
        "unverified"
    }


def test_answers_that_are_fluent_and_wrong_only_under_load_are_caught(run):
    (point,) = run("wrong-under-load", "--osl", "6000", "--conc", "16", code=3)
    before, _ = point["canary"]
    assert {answer["grade"] for answer in before["answers"]} == {"right"}
    assert (point["verdict"], point["failed"]) == ("invalid", 0)
    assert "canary failed under load" in point["reasons"][0]
    assert "Lyon" in point["reasons"][0]


def test_zero_tokens_are_failures(run):
    point, _ = run("zero-tokens", code=3)
    assert (point["failures"], point["total_output_tokens"]) == ({"too few tokens": 16}, 0)


def test_a_server_15_times_too_slow_stops_the_sweep_before_its_first_point(run):
    expected = "sweep.expected=[{concurrency: 2, isl: 32, osl: 400, median_tpot_ms: 1}]"
    (point,) = run("slow", "--set", expected, code=3)
    assert point["completed"] == 0
    assert "times too slow" in point["reasons"][0]


def test_a_worker_that_the_router_ejects_makes_the_point_invalid(run):
    health = "router.flags={health-check-interval-secs: 1, health-failure-threshold: 1}"
    endless = (
        "--conc",
        "16",
        "--isl",
        "8",
        "--osl",
        "9000",
        "--num-prompts",
        "400",
        "--warmups",
        "0",
    )
    (point,) = run("unhealthy-under-load", "--set", health, *endless, code=3, topology=HEADLINE)
    assert "a worker was dropped from routing" in point["reasons"][0]


def test_another_server_by_url_with_a_rate_goodput_and_a_key(orch):
    orch.env["OPENAI_API_KEY"] = "sk-very-secret"
    with ScriptedServer() as server:
        options = (
            "--request-rate",
            "10",
            "--goodput",
            "e2el:60000",
            "--conc",
            "4,8",
            "--repeat",
            "2",
        )
        where = ("--url", server.url, "--model", "m", "--tokenizer", "simulated", "--no-canary")
        result = orch("sweep", *where, *options, *SHORT, "--num-prompts", "6", "--json", code=None)
    points = result.json["points"]
    assert [(p["max_concurrency"], p["repeat"]) for p in points] == [(4, 1), (4, 2), (8, 1), (8, 2)]
    for point in points:  # On a busy machine the server may fall behind, which misses every limit.
        assert point["request_throughput"] > 0
        assert point["request_goodput:"] == point["request_throughput"] * point["sustained"]
    assert not any(point["simulated"] for point in points)
    assert [path for path, *_ in server.seen].count("/flush_cache") == 4
    assert {headers["Authorization"] for _, headers, *_ in server.seen} == {"Bearer sk-very-secret"}
