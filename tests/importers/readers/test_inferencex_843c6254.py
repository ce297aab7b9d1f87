"""The expected values are those that InferenceX's scripts print at this commit, with DRY_RUN=1."""

import pytest
import yaml

from tests.importers.readers.test_inferencex import REAL
from tests.support.plans import flags, process, schedule_of

WORKERS = """
            prefill: {tp: 8, ep: 8, dp-attn: true, additional-settings: [PREFILL_NODES=1]}
            decode: {tp: 8, ep: 8, dp-attn: true,
                     additional-settings: [DECODE_NODES=1, DECODE_MTP_SIZE=1]}"""
MASTER = f"""
tiny:
  image: acme/sglang:v0.5.12-rocm
  model: acme/Tiny
  runner: cluster:mi355x-amds
  framework: sglang-disagg
  router: {{name: sglang-router, version: 0.3.2}}
  kv-p2p-transfer: mori
  scenarios:
    fixed-seq-len:
      - isl: 1024
        osl: 128
        search-space:
          - spec-decoding: mtp
            conc-list: [256]{WORKERS}
    agentic-coding:
      - search-space:
          - spec-decoding: mtp
            kv-offloading: dram
            kv-offload-backend: {{name: hicache}}
            conc-list: [64, 96]{WORKERS}
"""
MODELS = r"""
Tiny: &tiny
  base_flags: --disaggregation-transfer-backend mori
  ep_flags: --moe-a2a-backend mori --ep-dispatch-algorithm fake
  mtp_flags: --speculative-algorithm NEXTN --speculative-eagle-topk 1 --stream-interval 1
  dp_flags: --enable-dp-attention --stream-interval 2
  prefill:
    disable_cuda_graph: true
    dp:
      chunked_prefill_size: MORI_MAX_DISPATCH_TOKENS_PREFILL * PREFILL_TP_SIZE
      context_length: 9217
    no_dp: {chunked_prefill_size: 4096, context_length: 5000, max_total_tokens: 70000}
  decode:
    ep_only: {context_length: 6000}
DeepSeek-V4-Pro: {}
DeepSeek-V4-Pro-DI: {<<: *tiny, base_flags: --disaggregation-transfer-backend mori --page-size 64}
DeepSeek-V4-Pro-AgentX: *tiny
GLM-5-FP8:
  <<: *tiny
  base_flags: --disaggregation-transfer-backend mori --model-loader-extra-config '{\"a\":1}'
"""
V4 = MASTER.replace("acme/Tiny", "acme/DeepSeek-V4-Pro").replace("v0.5.12", "v0.5.17")
DISPATCH = "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
CAP = "SGLANG_MORI_MOE_MAX_INPUT_TOKENS"
SWITCH = "SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD"


def imported(orch, master=MASTER, models=MODELS, code=0):
    files = (orch.write("master.yaml", master), "--models", orch.write("models.yaml", models))
    return orch("import", "inferencex", *files, "--key", "tiny", "--out", "new", code=code).err


def plans(orch, *changes):
    steps = schedule_of(orch.folder / "new" / "tiny.yaml", *changes).steps
    return {max(step.plan.sweep.concurrency): step.plan for step in steps}


def has(plan, name, wanted):
    """Asserts these flags and variables of a process. None stands for an absent one."""
    found = flags(launched := process(plan, name)) | launched.env
    assert {key: found.get(key) for key in wanted} == wanted


def test_a_dep_row_gets_the_all_to_all_and_speculates_on_both_roles(orch):
    assert "master.yaml:19: not carried over: the scenario agentic" in imported(orch)
    (plan,) = plans(orch).values()
    both = {
        "moe-a2a-backend": "mori",
        "speculative-algorithm": "NEXTN",
        "speculative-num-steps": "1",
        "stream-interval": "2",
        "context-length": "9217",
        "max-running-requests": "256",
        "SGLANG_MORI_COMBINE_DTYPE": "auto",
        "MORI_IO_QP_MAX_SGE": "2",
        SWITCH: "64",
    }
    has(plan, "prefill-0", both | {DISPATCH: "8192", CAP: "32768"})
    has(plan, "prefill-0", {"disable-cuda-graph": "", "cuda-graph-bs": None})
    has(plan, "decode-0", both | {DISPATCH: "64", CAP: "2703"})
    has(plan, "router", {"policy": "random", "cb-timeout-duration-secs": "15"})
    assert plan.labels.hardware == "mi355x"
    has(plans(orch, "mode=accuracy")[256], "decode-0", {CAP: None, "ep-dispatch-algorithm": None})


@pytest.mark.parametrize(
    ("layout", "backend", "context"),
    [("TP8", None, "5000"), ("TEP8", "mori", "6000"), ("DTP8", None, "5000")],
)
def test_ep_flags_and_the_context_follow_the_layout(orch, layout, backend, context):
    imported(orch)
    plan = plans(orch, "prefill.parallel=TP8", f"decode.parallel={layout}")[256]
    has(plan, "prefill-0", {"context-length": "5000", "max-total-tokens": "70000"})
    has(plan, "decode-0", {"moe-a2a-backend": backend, "context-length": context, SWITCH: "1024"})


@pytest.mark.slow
def test_deepseek_v4_has_its_own_entry_and_pinned_dispatch_tokens(orch):
    imported(orch, V4)
    plan = plans(orch)[256]
    both = {"page-size": "64", CAP: None, SWITCH: "64", "MORI_IO_QP_MAX_SEND_WR": "32767"}
    has(plan, "prefill-0", both | {DISPATCH: "16384", "chunked-prefill-size": "65536"})
    has(plan, "decode-0", both | {DISPATCH: "128", "SGLANG_SIMULATE_ACC_LEN": None})
    has(plans(orch, "decode.parallel=TP8")[256], "prefill-0", {SWITCH: "4096"})


@pytest.mark.slow
def test_each_agentic_concurrency_is_a_launch_with_a_host_cache_and_sticky_sessions(orch):
    assert "fork of aiperf" in imported(orch, V4)
    found = plans(orch)
    for width in (64, 96):
        both = {"max-running-requests": str(width), "page-size": "256", "enable-metrics": ""}
        has(found[width], "prefill-0", both | {"hicache-ratio": "3", "disable-radix-cache": None})
        has(found[width], "decode-0", both | {"hicache-ratio": None})
    has(found[64], "decode-0", {"SGLANG_SIMULATE_ACC_LEN": "1.79"})
    has(found[64], "router", {"policy": "consistent_hashing", "prefill-policy": None})
    assert (found[64].sweep.trace, found[256].sweep.trace) == ("agentx", None)
    assert found[64].sweep.aiperf_args == ["--session-header=X-SMG-Routing-Key"]
    has(plans(orch, "mode=accuracy")[64], "decode-0", {"SGLANG_SIMULATE_ACC_LEN": None})


def test_glm_gets_its_variables_and_its_json_unescaped(orch):
    assert "transformers" in imported(orch, MASTER.replace("acme/Tiny", "acme/GLM-5-FP8"))
    wanted = {"model-loader-extra-config": '{"a":1}', "SGLANG_ROCM_FUSED_DECODE_MLA": "0"}
    has(plans(orch)[256], "decode-0", wanted)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("prefill: {tp: 8", "prefill: {pp: 2, tp: 8", "prefill's pp of 2"),
        ("transfer: mori", "transfer: nixl", "kv-p2p-transfer nixl"),
        ("name: sglang-router", "name: dynamo", "the router dynamo"),
        ("name: hicache", "name: lmcache", "kv-offloading dram with lmcache"),
        ("PREFILL_NODES=1", "PREFILL_NODES=1 HICACHE_TIER=L3", "the setting HICACHE_TIER=L3"),
        ("  runner:", "  disagg: false\n  runner:", "disagg: false"),
        ("  ep_flags:", "  pp_flags: --pp-size 2\n  ep_flags:", "pp_flags"),
    ],
)
def test_what_would_launch_something_else_is_refused_by_name(orch, old, new, said):
    found = imported(orch, V4.replace(old, new), MODELS.replace(old, new), code=2)
    assert f"cannot be expressed in a topology: {said}" in found
    assert not (orch.folder / "new").exists()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[256]", "[100]", "100 requests do not divide"),
        ("[256]", "[256]\n            conc-end: 512", "conc-start and conc-end"),
        ("ep_only: {", "ep_only: {max_total_tokens: 9, ", "decode.ep_only.max_total_tokens"),
        ("MTP_SIZE=1", "MTP_SIZE=1 DECODE_MTP_SIZ=2", "the setting DECODE_MTP_SIZ"),
        ("--enable-dp-attention", "", "has no --enable-dp-attention"),
        (
            "NEXTN",
            "NEXTN --speculative-num-steps 5",
            "--speculative-num-steps, which InferenceX's scripts",
        ),
    ],
)
def test_what_differs_from_the_files_is_a_warning(orch, old, new, said):
    lines = imported(orch, MASTER.replace(old, new), MODELS.replace(old, new)).splitlines()
    assert [line for line in lines if line.startswith("warning") and said in line]


def test_a_pasted_no_break_space_is_named_at_its_line(orch):
    said = imported(orch, models=MODELS.replace("backend mori\n", "backend\xa0mori\n"), code=2)
    assert "models.yaml:3: base_flags: has U+00A0" in said


@pytest.mark.slow
@pytest.mark.skipif(not REAL.exists(), reason="InferenceX's files are not beside the checkout")
def test_every_real_multi_node_sglang_key_imports_and_plans(orch):
    master, models = (REAL / f"inferencex-843c6254-{x}.yaml" for x in ("amd-master", "models"))
    entries = yaml.load(master.read_text(), yaml.CSafeLoader).items()
    keys = [key for key, entry in entries if entry["multinode"] and "sglang" in entry["framework"]]
    found = []
    for key in keys:
        orch("import", "inferencex", master, "--models", models, "--key", key, "--out", "new")
        found += orch("plan", f"new/{key}.yaml", "--json").json["runs"]
    assert (len(keys), len(found)) == (10, 46)
    for argv in (p["argv"] for run in found for p in run["processes"]):
        assert ("--ep-size" in argv) == ("--moe-a2a-backend" in argv)
