"""The DeepSeek-R1 recipe gives the published launch lines, for any layout."""

import json
import runpy
import subprocess

import pytest

from orchestrator.spec.loading.suite import load_suite
from orchestrator.spec.loading.topology import shipped_topologies
from tests.support.plans import flags, plan_of, process, schedule_of
from tests.support.system import ROOT

PARITY = ROOT.parent / "shared" / "tools" / "check_parity.py"
DISPATCH = "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
CAP = "SGLANG_MORI_MOE_MAX_INPUT_TOKENS"
SWITCH = "SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD"


def limits(plan, name):
    found = process(plan, name)
    values = (flags(found)["max-running-requests"], *map(found.env.get, (DISPATCH, CAP, SWITCH)))
    return tuple(value and int(value) for value in values)


@pytest.mark.skipif(not PARITY.exists(), reason="the recorded launches are not beside the checkout")
@pytest.mark.slow
def test_every_recorded_launch_matches(orch, monkeypatch):
    def in_process(command, **_):
        result = orch(*command[1:], code=None)
        return subprocess.CompletedProcess(command, result.code, result.out, result.err)

    parity = runpy.run_path(str(PARITY))
    monkeypatch.setattr(subprocess, "run", in_process)  # It would start Python for each launch.
    cluster = orch.write("recorded.yaml", json.dumps(parity["CLUSTER"]))
    launches = map(json.loads, parity["RECORDED"].read_text().splitlines())
    assert [parity["check"](launch, cluster) for launch in launches] == [[]] * 44


@pytest.mark.parametrize("name", shipped_topologies())
def test_every_shipped_topology_compiles_under_its_own_name(name):
    assert load_suite(name).name == name
    assert schedule_of(name).loads


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (512, 64, 358, 128)),
        (["decode.mtp=3"], (512, 256, 1432, 128)),
        (["sweep.concurrency=100"], (104, 13, 72, 26)),
        (["sweep.concurrency=4"], (8, 1, 5, 2)),
        (["decode.parallel=DEP16"], (512, 32, 358, 64)),
        (["decode.parallel=TP8", "decode.mtp=2"], (128, 1536, 8109, 1024)),
        (["decode.parallel=TEP8"], (256, 512, 2703, 1024)),
        (["decode.parallel=DTP8"], (128, 512, 2703, 1024)),
        (["mode=accuracy"], (512, 64, None, 128)),
        (["decode.limits.dispatch_tokens=256"], (512, 256, 1433, 512)),
        (["decode.limits.dispatch_tokens=256", "decode.mtp=1"], (512, 256, 1432, 256)),
        (["decode.limits.max_running_requests=2 * concurrency"], (1024, 128, 716, 256)),
    ],
)
def test_decode_limits(overrides, expected):
    assert limits(plan_of(*overrides), "decode-0") == expected


def test_prefill_limits_follow_its_dispatch_tokens():
    plan = plan_of("prefill.parallel=DEP4", "prefill.limits.dispatch_tokens=4k")
    assert limits(plan, "prefill-0") == (512, 4096, 8192, 128)
    assert flags(process(plan, "prefill-0"))["chunked-prefill-size"] == "16384"


@pytest.mark.parametrize(
    ("layout", "present"),
    [
        ("TP8", set()),
        ("TEP8", {"ep-size"}),
        ("DTP8", {"dp-size", "enable-dp-attention"}),
        ("DEP8", {"ep-size", "dp-size", "enable-dp-attention", "moe-a2a-backend"}),
    ],
)
def test_only_dep_gets_the_all_to_all(layout, present):
    given = flags(process(plan_of(f"decode.parallel={layout}"), "decode-0"))
    assert (
        given.keys() & {"ep-size", "dp-size", "enable-dp-attention", "moe-a2a-backend"} == present
    )


def test_each_phase_has_its_own_combine_dtype():
    plan = plan_of("decode.combine_dtype=BF16")
    dtypes = [found.env["SGLANG_MORI_COMBINE_DTYPE"] for found in plan.ranks]
    assert dtypes == ["fp8_direct_cast", "bf16"]


def test_sdma_follows_two_batch_overlap():
    def sdma(*overrides):
        return [found.env.get("MORI_ENABLE_SDMA") for found in plan_of(*overrides).ranks]

    assert sdma() == ["true", None]
    assert sdma("prefill.flags.enable-two-batch-overlap=false") == [None, None]
    assert sdma("decode.flags.enable_two_batch_overlap=true") == ["true", "true"]


def test_accuracy_mode_drops_what_spoils_the_text_wherever_it_was_set():
    assert plan_of().benchmark_only == ("--ep-dispatch-algorithm fake", CAP)
    plan = plan_of(
        "mode=accuracy", "env.SGLANG_SIMULATE_ACC_LEN=3", "limits.moe_max_input_tokens=99"
    )
    assert plan.benchmark_only == ()
    for found in plan.ranks:
        assert found.env.keys().isdisjoint({CAP, "SGLANG_SIMULATE_ACC_LEN"})
        assert "fake" not in found.argv
    assert [found.code for found in plan.diagnostics].count("benchmark-only-dropped") == 2


@pytest.mark.parametrize(
    ("overrides", "sized_for"),
    [
        ([], 512),
        (["decode.parallel=TP8"], 512),
        (["decode.parallel=TP8", "prefill.parallel=DTP8"], None),
        (["limits.max_running_requests=512"], None),
        (["limits.max_running_requests=512", "env.X=!expr concurrency + 1"], 512),
        (["limits.max_running_requests=512", "env.X=!expr concurrency if mtp else 1"], None),
    ],
)
def test_a_plan_knows_whether_a_launch_line_depends_on_the_concurrency(overrides, sized_for):
    assert plan_of(*overrides).sized_for == sized_for
