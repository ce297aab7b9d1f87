"""Whether the workers that --metrics names did the work of their roles."""

import pytest

from orchestrator.bench.observers.prompt_tokens import PromptCounts, judge_transfer

INPUT = 10_000


def worker(computed=0, cached=0, transferred=None):
    return PromptCounts("worker", computed, cached, transferred)


@pytest.mark.parametrize(
    ("prefills", "decodes", "effect"),
    [
        pytest.param([], [], None, id="no metrics"),
        pytest.param([worker(INPUT)], [worker(INPUT)], None, id="a transfer counted as computed"),
        pytest.param([worker(20)], [worker(INPUT)], "invalid", id="only health checks on prefill"),
        pytest.param([worker(cached=INPUT)], [worker(INPUT)], None, id="prefill's cache served"),
        pytest.param([worker()], [], "unverified", id="no metrics of decode"),
        pytest.param([], [worker(900, 9000, 100)], None, id="decode's own cache served"),
        pytest.param([], [worker(0, 0, INPUT), worker(9, 0, 0)], None, id="a spare decode"),
        pytest.param([], [worker(0, 0, 5000), worker(5000, 0, 0)], "invalid", id="one bad NIC"),
    ],
)
def test_only_counters_that_show_a_fault_lower_the_verdict(prefills, decodes, effect):
    reason = judge_transfer(prefills, decodes, INPUT)
    assert (reason and reason.effect) == effect
