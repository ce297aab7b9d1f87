import pytest

from orchestrator.adapters.engines import engine_for
from orchestrator.deploy.checks.capacity import capacity_warnings, describe_capacities
from orchestrator.spec.plan.fit import Capacity
from tests.support.models import LLAMA_70B, sized


def differences(share, *changes):
    plan = sized(LLAMA_70B, "TP2", *changes)
    predicted = plan.groups[0].fit.kv_tokens
    capacity = Capacity("server-0", "server", int(share * predicted), predicted)
    return [str(found) for found in capacity_warnings(plan, [capacity])]


def test_only_a_large_difference_is_a_warning_and_only_a_loss_is_blamed_on_others():
    assert differences(0.92) == differences(1.08) == []
    (loss,), (gain,) = differences(0.6), differences(1.5)
    assert ("40% fewer" in loss, "Something else" in loss) == (True, True)
    assert ("50% more" in gain, "Something else" in gain) == (True, False)


def test_a_rough_guide_raises_no_alarm():
    assert differences(0.6, "flags.cpu-offload-gb=9") == []


def test_the_workers_of_a_role_share_one_sentence():
    found = [Capacity("p", "prefill", 5), *(Capacity("d", "decode", n, 9000) for n in (8100, 8000))]
    assert list(describe_capacities(found)) == [
        "prefill reports 5 KV tokens",
        "decode reports 8,000 to 8,100 KV tokens, and 9,000 were predicted",
    ]


@pytest.mark.parametrize(
    ("engine", "log"),
    [
        ("sglang", "max_total_num_tokens=11648, chunked_prefill_size=2048"),
        ("vllm", "GPU KV cache size: 11,648 tokens"),
        (
            "trtllm",
            "for max tokens in paged KV cache (96).\nfor max tokens in paged KV cache (11648).",
        ),
        ("atom", "num_kvcache_blocks=728"),
    ],
)
def test_each_engine_logs_its_capacity_in_its_own_words(engine, log):
    group = sized(LLAMA_70B, "TP8", engine=engine).groups[0]
    assert engine_for(engine, None).kv_tokens_in_log(group, log) == 11_648
