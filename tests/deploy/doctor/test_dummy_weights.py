"""Each engine's way of asking for made-up weights."""

import pytest

from orchestrator.deploy.doctor.checks import loads_weights
from tests.support.plans import DYNAMO, HEADLINE, TRTLLM, plan_of


@pytest.mark.parametrize(
    ("topology", "setting"),
    [
        (HEADLINE, "flags.load-format=dummy"),
        (DYNAMO, "flags.load_format=dummy"),
        ("smollm2-cpu-vllm", "flags.load-format=dummy"),
        (TRTLLM, "config.load_format=DUMMY"),
        ("dsv4-pro-atom-disagg", "flags.load_dummy=true"),
    ],
)
def test_only_the_hosts_of_such_workers_can_do_without_weights(topology, setting):
    plan = plan_of(f"decode.{setting}", "mode=throughput", topology=topology)
    needs = {rank.role: loads_weights(plan, rank.host) for rank in plan.ranks}
    assert needs == {"prefill": True, "decode": False}
