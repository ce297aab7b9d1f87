"""What `orch top` makes of a worker's recent samples."""

from orchestrator.deploy.telemetry.activity import activity_of
from tests.support.plans import plan_of, process

SERVER = process(plan_of(topology="dsr1-fp8-h200"), "server-0")


def samples(rising, **gauges):
    """Each counter in `rising` gains its figure in each second."""
    return [
        {"time": second} | {name: step * second for name, step in rising.items()} | gauges
        for second in range(10)
    ]


def shown(rows):
    activity = activity_of(SERVER, [rows], "")
    return activity.running, activity.waiting, activity.kv_usage


def test_sglangs_running_requests_include_those_that_it_has_just_admitted():
    timers = {"next_token_seconds": 7.5, "forward_seconds": 0.5, "prompt_tokens": 500}
    rows = samples(timers, running=4, waiting=16, kv_usage=0.1, logged_throughput=90)
    assert shown(rows) == (8, 16, 0.1)


def test_gauges_that_a_busy_sglang_has_not_set_are_not_shown():
    rows = samples({"next_token_seconds": 8}, running=0, waiting=0, kv_usage=0, logged_throughput=0)
    assert shown(rows) == (8, None, None)


def test_an_idle_sglang_is_not_shown_with_the_requests_of_its_last_batch():
    idle = {"next_token_seconds": 0}
    after_a_load = samples(idle, running=8, waiting=3, kv_usage=0.5, logged_throughput=90)
    at_rest = samples(idle, running=0, waiting=0, kv_usage=0, logged_throughput=0)
    assert (shown(after_a_load), shown(at_rest)) == ((0, None, None), (0, 0, 0))


def test_vllms_gauges_are_shown_as_they_are():
    rows = samples({"forward_seconds": 0.5}, running=8, waiting=16, kv_usage=0.1)
    assert shown(rows) == (8, 16, 0.1)
