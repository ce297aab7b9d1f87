"""`flags.api-key` alone protects a deployment, behind each real router."""

import pytest
import requests

from orchestrator.spec.diagnostics import RunError

KEY = "a-made-up-key"


@pytest.mark.parametrize("topology", ["smollm2-cpu-vllm", "smollm2-cpu-disagg"])
def test_the_router_serves_those_who_have_the_key_and_nobody_else(orch, topology):
    orch.write_cluster()
    up = orch("up", topology, "--sim", "--set", f"flags.api-key={KEY}", "--json").json
    body = {"model": up["model"], "prompt": "Hello", "max_tokens": 2}

    def status(**headers):
        url = f"{up['url']}/v1/completions"
        return requests.post(url, json=body, headers=headers, timeout=30).status_code

    assert status(Authorization=f"Bearer {KEY}") == 200
    assert (status(), status(Authorization="Bearer another")) == (401, 401)
    workers = orch("top", "--json").json["workers"]
    assert not any("401" in (worker["problem"] or "") for worker in workers)


@pytest.mark.parametrize("answer", [(401, {}), (500, {"error": "decode: 401 Unauthorized"})])
def test_a_refused_key_is_not_blamed_on_the_network(fake, answer):
    fake.completion = answer
    with pytest.raises(RunError, match=r"flags\.api-key") as caught:
        fake.up()
    assert "rdma" not in str(caught.value)


def test_a_failed_request_to_aggregated_servers_is_not_blamed_on_a_kv_transfer(fake):
    fake.completion = (500, {"error": "out of sorts"})
    with pytest.raises(RunError, match="HTTP 500") as caught:
        fake.up({"prefill": None, "decode": None, "server.parallel": "TP8"})
    assert "rdma" not in str(caught.value)
