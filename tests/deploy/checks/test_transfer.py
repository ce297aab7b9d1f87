import json
from types import SimpleNamespace

import pytest

from orchestrator.adapters.frontends import frontend_of
from orchestrator.deploy.checks import transfer
from orchestrator.deploy.checks.transfer import prompt_tokens, transfer_since
from orchestrator.deploy.fleet.http import Reply
from orchestrator.deploy.watching.probes import Probes
from tests.support.plans import DYNAMO, plan_of

BY_SOURCE = """vllm:prompt_tokens_by_source_total{{engine="0",source="external_kv_transfer"}} {sent}
vllm:prompt_tokens_by_source_total{{engine="0",source="local_compute"}} {computed}"""
OLDER = """vllm:external_prefix_cache_hits_total{{engine="0"}} {sent}
vllm:external_prefix_cache_queries_total{{engine="0"}} {both}"""


@pytest.mark.parametrize("page", [BY_SOURCE, OLDER])
@pytest.mark.parametrize(
    ("second", "said"),
    [((700, 7), ""), ((0, 0), ""), ((0, 700), "0 of 700"), ((9, 91), "9 of 100")],
)
def test_each_decode_worker_must_get_most_of_its_prompts_by_transfer(page, second, said):
    counts = {"b": (0, 0), "c": (0, 0)}

    def node(host):
        def http(*_):
            sent, computed = counts[host]
            return Reply(200, page.format(sent=sent, computed=computed, both=sent + computed))

        return SimpleNamespace(http=http)

    plan = plan_of("decode.workers=2", topology="smollm2-cpu-vllm", hosts="a,b,c")
    probes = Probes(plan, {host: node(host) for host in counts})
    before = prompt_tokens(probes)
    counts |= {"b": (5000, 5), "c": second}
    problem = transfer_since(probes, before)
    assert (
        (problem.text.startswith("decode-1 on c") and said in problem.text) if said else not problem
    )


def dynamo_probes(answer):
    plan = plan_of("router.replicas=2", topology="smollm2-mocker", hosts="a")
    return Probes(plan, {"a": SimpleNamespace(http=lambda url, *_: Reply(200, answer(url)))})


@pytest.mark.parametrize("uses_prefill", [True, False])
def test_every_front_end_is_asked_and_decode_alone_does_not_pass(uses_prefill, monkeypatch):
    asked = []

    def answer(url):
        if url.endswith("/metrics"):
            count = len(asked) / 2 * uses_prefill
            return f'dynamo_component_requests_total{{dynamo_endpoint="generate"}} {count}'
        asked.append(url)
        return '{"usage": {"completion_tokens": 4}}'

    monkeypatch.setattr(transfer, "COUNTER_SECONDS", 0)
    problem = transfer.try_requests(dynamo_probes(answer))
    assert set(asked) == {f"http://a:{port}/v1/completions" for port in (30000, 30020)}
    skipped = ("no-transfer", "decode answered 8 requests, and prefill saw 0 of them")
    assert problem == (None if uses_prefill else skipped)


@pytest.mark.parametrize(
    ("listed", "said", "is_stale"),
    [
        ([], "not routing to 2 of 2 prefill workers, 1 of 1 decode workers", False),
        (["prefill", "prefill", "kv-router"], "not routing to 1 of 1 decode workers", False),
        (["prefill", "backend"], "not routing to 1 of 2 prefill workers", False),
        (["prefill", "prefill", "tensorrt_llm"], None, False),
        (["prefill", "prefill", "backend", "backend"], None, True),
    ],
)
def test_dynamos_health_is_judged_by_the_workers_that_it_lists(listed, said, is_stale):
    endpoints = ("generate", "clear_kv_blocks")
    rows = [{"component": name, "endpoint": endpoint} for name in listed for endpoint in endpoints]
    probes = dynamo_probes(lambda url: json.dumps({"status": "healthy", "instances": rows}))
    problem = probes.check(router := probes.plan.router)
    assert (problem and problem.text, probes.lists_dead_workers(router)) == (said, is_stale)


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ("flags.tokenizer-worker-num=1", 3),
        ("flags.tokenizer-worker-num=4", None),
        ("router.env.DYN_ROUTER_CONDITIONAL_DISAGG=1", None),
    ],
)
def test_prefills_count_is_not_used_where_it_may_rightly_fall_short(change, count):
    plan = plan_of(change, topology=DYNAMO)
    metrics = 'dynamo_component_requests_total{dynamo_endpoint="generate"} 3'
    assert frontend_of(plan).requests_served(plan, metrics) == count
