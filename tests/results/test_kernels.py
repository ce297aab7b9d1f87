import gzip
import json
from collections import Counter

import pytest

from orchestrator.results.kernels import kind_of
from tests.support.system import ROOT

REAL = sorted((ROOT.parent / "shared/data/third-party/gpu-traces").glob("*.json.gz"))


def event(name, start, length, category="kernel", stream=0):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 0,
        "tid": stream,
        "ts": start,
        "dur": length,
    }


def trace(orch, name, *events):
    return orch.write(name, json.dumps({"traceEvents": events, "traceName": name}))


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.name)
def test_a_real_trace_sums_as_it_does_when_it_is_read_whole(orch, path):
    totals, calls = Counter(), Counter()
    for each in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]:
        if each.get("cat") == "kernel":
            totals.update({each["name"]: each["dur"]})
            calls.update([each["name"]])
    found = orch("kernels", path, "--json").json
    assert {k["name"]: k["calls"] for k in found["kernels"]} == calls
    assert {k["name"]: k["total_us"] for k in found["kernels"]} == pytest.approx(totals, abs=0.001)
    assert min(found["kinds"][kind] for kind in ("attention", "GEMM", "idle")) > 0
    assert bool(found["kinds"]["MoE"]) == ("vllm" in path.name)  # Those two are of gpt-oss.


def test_idle_is_the_time_that_no_stream_is_busy(orch):
    overlapping = (
        event("gemm", 0, 10),
        event("ncclDevKernel", 5, 10, stream=1),
        event("gemm", 30, 10),
    )
    others = (event("aten::mm", 0, 99, "cpu_op"), event("Memcpy", 20, 4, "gpu_memcpy"))
    found = orch("kernels", trace(orch, "t.json", *others, *overlapping), "--json").json
    kinds = {kind: us for kind, us in found["kinds"].items() if us}
    assert kinds == {"GEMM": 20, "communication": 10, "memory copies": 4, "idle": 11}
    assert (found["span_us"], [k["name"] for k in found["kernels"]]) == (
        40,
        ["gemm", "ncclDevKernel"],
    )


def test_on_a_cpu_an_operator_has_only_its_own_time(orch):
    nested = [event("aten::mm", 2, 6, "cpu_op"), event("aten::linear", 0, 10, "cpu_op")]
    found = orch("kernels", orch.write("list.json", json.dumps(nested)), "--json").json
    assert (found["device"], [k["total_us"] for k in found["kernels"]]) == ("CPU", [6, 4])


def test_the_change_shows_a_kernel_that_was_replaced_and_warns_of_unlike_lengths(orch):
    a = trace(orch, "a.json", event("old_attn", 0, 50), event("norm", 50, 5))
    b = trace(orch, "b.json", event("new_attn", 0, 20), event("norm", 20, 6))
    found = orch("kernels", a, b, "--json").json
    changes = [(k["name"], k["change_us"]) for k in found["kernels"]]
    assert (changes, found["notes"]) == ([("old_attn", -50), ("new_attn", 20), ("norm", 1)], [])
    assert "-60.0%" in orch("kernels", a, b).out
    twice = trace(orch, "c.json", event("norm", 0, 5), event("norm", 5, 5))
    assert "2 times as often" in orch("kernels", a, twice).out


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (gzip.compress(b'{"traceEvents": [' + b"{}," * 99_999 + b"{}]}")[:-40], "cut short"),
        (b'{"traceEvents": [{"ph": "X"', "cut short"),
        (b"", "cut short"),
        (b'{"traceEvents": [1]}', "a format that orch does not know"),
        (b'{"points": []}', "no GPU kernel"),
    ],
)
def test_what_is_no_trace_is_refused(orch, content, said):
    (orch.folder / "t").write_bytes(content)
    assert said in orch("kernels", "t", code=2).err


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", "communication"),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>", "communication"),
        ("void deep_ep::internode_ll::dispatch<true, 7168>", "communication"),
        ("void mori::moe::EpCombineIntraNodeKernel<hip_bfloat16>", "communication"),
        ("fused_moe_kernel", "MoE"),
        ("aiter::fmoe_bf16_blockscaleFp8_g1u1_vs_silu", "MoE"),
        ("_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1", "MoE"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<cutlass::gemm::X>>", "attention"),
        ("aiter::mla_a8w8_qh16_qseqlen1_gqaratio16", "attention"),
        ("nvjet_tst_128x8_64x12_2x1_v_bz_TNT", "GEMM"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias", "GEMM"),
        ("void rotary_embedding_kernel<c10::BFloat16, (vllm::Fp8KVCacheDataType)0>", "other"),
    ],
)
def test_a_kernels_kind(name, kind):
    assert kind_of(name) == kind
