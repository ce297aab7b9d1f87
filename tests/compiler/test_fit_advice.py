"""Each `--set` that `orch fit` advises is applied. It must compile, and do what it says."""

import re

import pytest

from tests.support.models import BLOCK_FP8, LLAMA_70B, R1, findings_of, fit_of

SWEEP = ("sweep.isl=8000", "sweep.osl=1000", "sweep.concurrency=[512]")
TOKEN_CAPS = [
    ("sglang", "limits.max_total_tokens=50000"),
    ("sglang", "server.flags.max-total-tokens=50000"),
    ("vllm", "flags.num-gpu-blocks-override=3000"),
    ("trtllm", "config.kv_cache_config.max_tokens=50000"),
]
BYTE_CAPS = [
    ("vllm", "flags.kv-cache-memory-bytes=4G"),
    ("trtllm", "config.kv_cache_config.max_gpu_total_bytes=4000000000"),
]
UNCAPPED = [(engine, "name=uncapped") for engine in ("sglang", "vllm", "trtllm", "atom")]


def remedy_lines(code, *arguments, **keywords):
    findings = [x for x in findings_of(*arguments, **keywords) if x.code == code]
    return findings[0].remedy.splitlines() if findings else None


def changes_in(line):
    return re.findall(r"--set (\S+)", line)


@pytest.mark.parametrize(("engine", "cap"), [*TOKEN_CAPS, *BYTE_CAPS, *UNCAPPED])
def test_each_remedy_for_a_full_cache_holds_as_many_requests_as_it_says(engine, cap):
    launch = (LLAMA_70B, "TP4", *SWEEP, "limits.context_length=9100", cap)
    before = fit_of(*launch, engine=engine).requests
    lines = remedy_lines("sweep-exceeds-cache", *launch, engine=engine)
    for line in lines:
        after = fit_of(*launch, *changes_in(line), engine=engine).requests
        assert after > before, line
        if promised := re.search(r"holds ([\d,]+)", line):
            assert after == int(promised[1].replace(",", ""))
        else:
            assert after >= 512, line
    said = "\n".join(lines)
    assert ("FP8" in said) == ((engine, cap) not in TOKEN_CAPS)
    assert ("higher cap" in said) == ((engine, cap) not in UNCAPPED)


def test_a_cap_is_not_raised_beyond_the_gpus_memory_nor_where_memory_is_the_limit():
    launch = (LLAMA_70B, "TP4", *SWEEP, "limits.context_length=9100")
    capped = (*launch, "flags.num-gpu-blocks-override=3000")
    raised = changes_in(remedy_lines("sweep-exceeds-cache", *capped, engine="vllm")[0])
    tokens = fit_of(*capped, *raised, engine="vllm").kv_tokens
    assert 48_000 < tokens <= fit_of(*launch, engine="vllm").kv_tokens

    said = "\n".join(
        remedy_lines("sweep-exceeds-cache", *launch, "limits.max_total_tokens=9000000")
    )
    assert ("max_total_tokens" in said, "FP8" in said) == (False, True)


def test_the_workers_that_hold_them_all_end_the_warning_although_each_has_a_request_limit():
    launch = (LLAMA_70B, "TP2", *SWEEP, "limits.max_running_requests=64")
    (line,) = (x for x in remedy_lines("sweep-exceeds-cache", *launch) if "workers" in x)
    assert remedy_lines("sweep-exceeds-cache", *launch, *changes_in(line)) is None


def test_dp_attention_holds_more_of_a_latent_cache_as_is_advised():
    assert "DP attention" in remedy_lines("sweep-exceeds-cache", R1 | BLOCK_FP8, "TP8", *SWEEP)[-1]
    with_tp, with_dp = (fit_of(R1 | BLOCK_FP8, layout, *SWEEP) for layout in ("TP8", "DEP8"))
    assert with_dp.requests > 2 * with_tp.requests


@pytest.mark.parametrize(
    ("engine", "code", "changes"),
    [
        ("vllm", "request-exceeds-cache", ["flags.num-gpu-blocks-override=100"]),
        ("vllm", "request-exceeds-cache", ["flags.num-gpu-blocks-override=1000"]),
        ("vllm", "request-exceeds-cache", ["flags.kv-cache-memory-bytes=100M"]),
        (
            "vllm",
            "request-exceeds-cache",
            ["flags.num-gpu-blocks-override=100", "flags.gpu-memory-utilization=0.7"],
        ),
        ("trtllm", "request-exceeds-cache", ["config.kv_cache_config.max_tokens=4096"]),
        ("sglang", "weights-too-large", ["flags.mem-fraction-static=0.2"]),
        ("vllm", "weights-too-large", ["flags.gpu-memory-utilization=0.2"]),
        ("atom", "weights-too-large", ["flags.gpu-memory-utilization=0.1"]),
    ],
)
def test_each_remedy_for_a_cache_that_holds_no_request_ends_the_error(engine, code, changes):
    launch = (LLAMA_70B, "TP4", *SWEEP, *changes)
    lines = [line for line in remedy_lines(code, *launch, engine=engine) if changes_in(line)]
    assert lines
    for line in lines:
        after = findings_of(*launch, *changes_in(line), engine=engine)
        assert [x.code for x in after if x.level == "error"] == [], line


def test_keeping_the_dense_mlp_whole_ends_its_error():
    launch = (R1 | BLOCK_FP8, "DEP32", "flags.moe-a2a-backend=deepep")
    (line,) = filter(changes_in, remedy_lines("quantization-block", *launch))
    assert remedy_lines("quantization-block", *launch, *changes_in(line)) is None
