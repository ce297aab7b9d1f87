"""Other tools' result files, as baselines."""

import json

import pytest

from orchestrator import api
from tests.support.runs import write_run
from tests.support.system import ROOT

SHARED = ROOT.parent / "shared"
COMMON = {
    "max_concurrency": 32,
    "completed": 10,
    "duration": 2,
    "total_input_tokens": 640,
    "total_output_tokens": 80,
    "output_throughput": 40,
    "median_ttft_ms": 200,
    "median_tpot_ms": 0,
}
VLLM = COMMON | {"num_prompts": 10, "request_rate": "inf", "total_token_throughput": 360}
SGLANG = COMMON | {"request_rate": float("inf"), "input_throughput": 320, "dataset_name": "random"}
SGLANG |= {"random_input_len": 64, "random_output_len": 8, "median_e2e_latency_ms": 900}
RAW = VLLM | {"best_of": 1, "p99.9_ttft_ms": 300}
AGGREGATE = {"conc": 32, "isl": 64, "osl": 8, "hw": "h200", "tp": 8, "median_ttft": 0.2}
AGGREGATE |= {"tput_per_gpu": 45, "output_tput_per_gpu": 5, "model": "amd/DeepSeek-R1-0528-MXFP4"}


@pytest.fixture
def own(orch):
    point = {"achieved": {"mean_input": 58, "mean_output": 7.2}}
    changes = ("sweep={isl: 64, osl: 8}", f"model={AGGREGATE['model']}")
    return write_run(orch.folder / "own", [point], *changes, simulated=False)


@pytest.mark.parametrize(
    ("row", "tool"),
    [
        (VLLM, "vllm bench serve"),
        (SGLANG, "sglang.bench_serving"),
        (RAW, "InferenceX"),
        (AGGREGATE, "InferenceX"),
    ],
)
def test_each_is_compared_and_its_method_is_said(orch, own, row, tool):
    found = orch("compare", orch.write("theirs.json", json.dumps(row)), own, "--json").json
    figures = {each["metric"]: each["a"] for each in found["comparisons"]}
    assert figures["total_token_throughput"] == pytest.approx(360)
    assert figures["output_throughput"] == pytest.approx(40)
    assert figures["median_ttft_ms"] == pytest.approx(200)
    assert "median_tpot_ms" not in figures
    notes = " ".join(found["notes"])
    assert f"{tool} differs from orch in its method" in notes
    assert f"unverified: {tool} measured this point" in notes
    assert ("mean input/output lengths are 64/8 and 58/7" in notes) == (row is not AGGREGATE)


def test_a_file_that_states_no_lengths_is_matched_by_its_means(orch, own):
    near = orch.write("near.json", json.dumps(VLLM | {"total_input_tokens": 570}))
    far = orch.write("far.json", json.dumps(VLLM | {"total_input_tokens": 1280}))
    assert {each.isl for each in api.compare(near, own).comparisons} == {64}
    assert "128/8 at concurrency 32" in orch("compare", far, own, code=2).err


@pytest.mark.parametrize("form", ["lines", "list", "folder", "windows"])
def test_several_results_make_one_curve(orch, form):
    rows = [SGLANG | {"max_concurrency": concurrency} for concurrency in (8, 4, 8)]
    lines = "".join(f"{json.dumps(row)}\n" for row in rows)
    path = orch.write("r/all.jsonl", json.dumps(rows, indent=1) if form == "list" else lines)
    if form == "windows":
        path.write_bytes(lines.replace("\n", "\r\n").encode("utf-16"))
    (ranking,) = api.rank(path.parent if form == "folder" else path)
    (standing,) = ranking.standings
    assert [point.slot for point in standing.run.points] == [(4, 0, 1), (8, 0, 1), (8, 0, 2)]
    assert {point.verdict for point in standing.run.points} == {"unverified"}


def test_aggregates_share_a_ranking_with_our_own_runs(orch, own):
    rows = [AGGREGATE, AGGREGATE | {"hw": "b200", "tput_per_gpu": 90}]
    made = orch("report", orch.write("agg.json", json.dumps(rows)), own, "--json").json
    (ranking,) = made["rankings"]
    assert [each["name"] for each in ranking["entries"]] == ["b200 tp=8", "h200 tp=8", "run"]
    assert "InferenceX differs from orch" in (orch.folder / "report.html").read_text()
    assert "one deployment on each side" in orch("compare", "agg.json", own, code=2).err


def test_an_export_of_a_rehearsal_is_still_simulated(orch, own):
    write_run(orch.folder / "sim", [{}], "sweep={isl: 64, osl: 8}")
    orch("export", "sim")
    assert "simulated and real" in orch("compare", "sim/export", own, code=2).err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (json.dumps(VLLM)[:-9], "cannot be read as JSON"),
        ('{"some": "thing"}', "no benchmark result that orch can read"),
        (json.dumps({"completed": 1, "output_throughput": 1}), "has no 'total_input_tokens'"),
        (json.dumps(VLLM | {"max_concurrency": "many"}), "max_concurrency"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(orch, own, text, said):
    assert said in orch("compare", orch.write("bad.json", text), own, code=2).err


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared samples")
def test_inferencexs_own_two_files_agree():
    raw, aggregate = (SHARED / "data" / f"result-{kind}.json" for kind in ("raw", "aggregated"))
    changes = [each.change for each in api.compare(raw, aggregate).comparisons]
    assert changes == pytest.approx([0] * 6, abs=1e-9)


def test_rates_and_models_are_no_repeats(orch, own):
    rates = orch.write("r.json", json.dumps([VLLM | {"request_rate": rate} for rate in (1, 4)]))
    found = api.compare(rates, rates).comparisons
    assert {(each.request_rate, each.repeats) for each in found} == {(1, (1, 1)), (4, (1, 1))}
    assert "no point in common" in orch("compare", rates, own, code=2).err
    models = orch.write("m.json", json.dumps([VLLM | {"model_id": name} for name in "ab"]))
    assert "one deployment on each side" in orch("compare", models, own, code=2).err


@pytest.mark.parametrize("fault", [{"num_prompts": 99}, {"median_ttft_ms": 0}])
def test_a_result_that_lacks_something_passes_no_gate(orch, fault):
    row = VLLM | {"median_tpot_ms": 5}
    a, b = orch.write("a.json", json.dumps(row)), orch.write("b.json", json.dumps(row | fault))
    assert api.compare(a, a, noise=0.001, gate=True).passes_gate
    assert not api.compare(a, b, noise=0.001, gate=True).passes_gate


def test_lengths_that_are_only_stated_to_be_equal_get_no_verdict(orch, own):
    half = orch.write("half.json", json.dumps(SGLANG | {"total_input_tokens": 320}))
    assert {each.verdict for each in api.compare(half, own, noise=0.01).comparisons} == {
        "inconclusive"
    }


@pytest.mark.parametrize(
    ("row", "verdict"),
    [
        (VLLM | {"num_prompts": 100}, "invalid"),
        (COMMON | {"total_token_throughput": 360, "failed": 90}, "invalid"),
        (SGLANG | {"errors": [""] * 10 + ["timeout"] * 90}, "invalid"),
        (SGLANG | {"completed": 0}, "invalid"),
        (VLLM | {"num_prompts": 1000, "completed": 999}, "unverified"),
    ],
)
def test_failed_requests_are_judged_as_in_our_own_points(orch, row, verdict):
    (ranking,) = api.rank(orch.write("theirs.json", json.dumps(row)))
    assert ranking.standings[0].level.verdict == verdict
    assert bool(ranking.winner) == (verdict != "invalid")
