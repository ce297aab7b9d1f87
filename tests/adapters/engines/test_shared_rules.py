"""A rule that is written once still speaks in the terms of the topology's engine."""

import pytest

from tests.support.plans import HEADLINE, errors_of, plan_of

VLLM, ATOM = "kimi-k2.5-vllm-disagg", "dsv4-pro-atom-disagg"


@pytest.mark.parametrize(
    ("topology", "flag"),
    [(HEADLINE, "--context-length"), (VLLM, "--max-model-len"), (ATOM, "--max-model-len")],
)
def test_a_finding_names_the_engines_flag_and_its_remedy_removes_it(topology, flag):
    short = "decode.limits.context_length=100"
    (error,) = errors_of(short, topology=topology)
    assert flag in error.message
    assert error.origin.key == "decode.limits.context_length"
    plan_of(short, error.remedy.partition("--set ")[2], topology=topology)


def test_an_engines_own_rule_adds_to_the_shared_one_with_its_code():
    faults = ("flags.mem-fraction-static=85", "flags.served-model-name=a:b")
    assert [error.code for error in errors_of(*faults)] == ["out-of-range"] * 2
