import json
import shutil

import pytest

from orchestrator import api
from orchestrator.results import Accuracy, SuiteRecord
from orchestrator.results.store.run_folder import RunFolder
from tests.support.runs import CHANGED, around, write_run
from tests.support.system import ROOT

SAME_TWICE = ROOT.parent / "shared/cases/sglang-cpu/same-twice"


@pytest.fixture
def run(orch):
    return lambda name, *more, **keys: write_run(orch.folder / name, *more, **keys).name


def test_each_metric_gets_a_verdict_and_the_settings_are_listed(orch, run):
    a = run("a", around(output_throughput=100, median_tpot_ms=10, median_ttft_ms=50))
    b = run(
        "b", around(output_throughput=101, median_tpot_ms=9, median_ttft_ms=60), "env.X='a|<b>@c'"
    )
    found = orch("compare", a, b, "--json").json
    verdicts = {c["metric"]: (c["verdict"], round(c["change"], 3)) for c in found["comparisons"]}
    assert verdicts["output_throughput"] == ("same", 0.01)
    assert verdicts["median_tpot_ms"] == ("better", -0.1)
    assert verdicts["median_ttft_ms"] == ("worse", 0.2)
    assert [d["name"] for d in found["differences"]] == ["X", "X"]

    gate = ("compare", a, b, "--fail-on-regression", "--metric")
    text = orch(*gate, "median_ttft_ms", "--markdown", code=3).out
    assert "| decode | X | not set | a\\|\\<b\\>@&#8203;c |" in text
    assert "simulated" in text
    assert text.startswith("**B is worse than A, in median TTFT (+20.0%).**")
    orch(*gate, "median_tpot_ms")


def test_a_comparison_opens_with_its_verdict_and_names_the_keys_of_its_metrics(orch, run):
    a, b = run("a", around(output_throughput=100)), run("b", around(output_throughput=150), CHANGED)
    lines = orch("compare", a, b, "--metric", "output_throughput").out.splitlines()
    assert lines[0] == "B is better than A, in output throughput (+50.0%)."
    assert lines[-1].endswith("these metrics are output_throughput.")


def test_markdown_says_why_nothing_was_compared(orch, run):
    page = orch("compare", run("a", [{}]), "nowhere", "--markdown", code=2).out
    assert page.startswith("**orch could not compare these results.**")
    assert "nowhere" in page


def test_one_repeat_needs_a_known_noise_and_passes_no_gate_without_it(orch, run):
    a, b = run("a", [{}]), run("b", [{"output_throughput": 110}])
    assert "gets no verdict" in orch("compare", a, b, "--fail-on-regression", code=3).out
    found = orch("compare", a, b, "--noise", "output_throughput=1%", "--json").json["comparisons"]
    assert [c["metric"] for c in found if c["verdict"] != "inconclusive"] == ["output_throughput"]
    assert "1.5%" in orch("compare", a, b, "--noise", "0.79", code=2).err


@pytest.mark.parametrize(
    ("overrides", "keys", "said"),
    [
        ([], {"simulated": False}, "simulated and real"),
        (["sweep.isl=64"], {}, "no point in common"),
        (["sweep.range_ratio=0"], {}, "range_ratio is 0.8 and 0.0"),
    ],
)
def test_unlike_runs_are_refused(orch, run, overrides, keys, said):
    assert said in orch("compare", run("a", [{}]), run("b", [{}], *overrides, **keys), code=2).err


def test_an_invalid_point_is_left_out_and_fails_the_command(orch, run):
    good, bad = {"max_concurrency": 4}, {"verdict": "invalid", "reasons": ["it talked nonsense"]}
    found = orch("compare", run("a", [good, {}]), run("b", [good, bad]), "--json", code=3).json
    assert {c["concurrency"] for c in found["comparisons"]} == {4}
    assert found["refused"] == ["8192/1024 at concurrency 32 is invalid in b: it talked nonsense"]


def test_a_grid_is_mapped(orch, run):
    for isl, wins in ((1024, (100, 90)), (8192, (110, 100))):
        for side, rates in (("a", (100, 100)), ("b", wins)):
            points = [
                {"max_concurrency": c, "output_throughput": r}
                for c, r in zip((4, 64), rates, strict=True)
            ]
            run(f"{side}/{isl}", points * 2, f"sweep.isl={isl}", f"env.SIDE={side}")
    lines = orch("compare", "a", "b", "--metric", "output_throughput").out.splitlines()
    rows = [" ".join(line.split()) for line in lines]
    start = rows.index("input conc 4 conc 64")
    assert rows[start + 1 : start + 3] == [
        "1024 same (+0.0%) A (-10.0%)",
        "8192 B (+10.0%) same (+0.0%)",
    ]


def test_two_nights_of_a_suite_are_matched_entry_by_entry(orch, run):
    for night, rate in (("a", 200), ("b", 100)):
        run(f"{night}/narrow", [{}, {}])
        run(f"{night}/wide", [{"output_throughput": rate}] * 2, "decode.workers=2")
    found = orch("compare", "a", "b", "--metric", "output_throughput", "--json").json["comparisons"]
    assert [(c["entry"], c["verdict"]) for c in found] == [("narrow", "same"), ("wide", "worse")]


@pytest.mark.parametrize(
    "fault", ["lacks 8192/1024 at concurrency 4", "failed: it crashed", "accuracy"]
)
def test_the_gate_fails_where_b_did_not_get_as_far_as_a(orch, run, fault):
    both = [{}, {}, *[{"max_concurrency": 4}] * 2]
    run("s/a", both)
    run("s/b", both[:2] if "lacks" in fault else both)
    suite = RunFolder(orch.folder / "s")
    failures = {"b": "it crashed"} if "failed" in fault else {}
    suite.write_suite(SuiteRecord("s", [["a"], ["b"]], failures))
    score = {"task": "t", "metric": "m", "score": 0.5, "threshold": 0.5, "concurrency": 1}
    score["stderr"] = 0.001
    suite.entry(["a"]).write_accuracy(Accuracy(**score, passed=True))
    suite.entry(["b"]).write_accuracy(Accuracy(**score, passed=fault != "accuracy"))
    assert fault in orch("compare", "s", "--fail-on-regression", code=3).out
    orch("compare", "s/b", "s/a", "--fail-on-regression")


def test_a_difference_in_method_is_listed(orch, run):
    found = orch("compare", run("a", [{}]), run("b", [{}], "sweep.warmups=0"), "--json").json
    assert found["differences"] == [{"role": "sweep", "name": "warmups", "a": None, "b": "0"}]


def test_a_copy_of_a_run_is_no_repeat(orch, run):
    run("a/first", around(output_throughput=100))
    shutil.copytree(orch.folder / "a/first", orch.folder / "a/copy")
    found = orch("compare", "a", run("b", [{}]), "--json").json
    assert found["comparisons"][0]["repeats"] == [3, 1]


def test_a_metric_that_no_point_has_is_named(orch, run):
    a, b = (run(name, [{"median_tpot_ms": 0}]) for name in "ab")
    said = orch("compare", a, b, "--metric", "median_tpot_ms").out
    assert "No point has a figure for median_tpot_ms" in said


@pytest.mark.parametrize("damage", [{"gpus": None}, {"output_throughput": -1}, {"verdict": "ok"}])
def test_a_point_of_the_wrong_shape_is_named(orch, run, damage):
    said = orch("compare", run("a", [{}]), run("b", [damage]), code=1).err
    assert "conc32-r1.json cannot be read" in said


def test_a_latency_that_b_could_not_measure_is_not_compared_and_fails_the_gate(orch, run):
    held = {
        "unmeasured": ["ttft"],
        "median_ttft_ms": 1,
        "verdict": "unverified",
        "reasons": ["held"],
    }
    a, b = run("a", [{}, {}]), run("b", [held, held])
    found = orch("compare", a, b, "--json", "--fail-on-regression", code=3).json
    assert not any("ttft" in c["metric"] for c in found["comparisons"])
    assert found["notes"] == ["some points are unverified: held"]


def test_an_older_runs_bias_is_said_and_is_never_taken_for_a_change(orch, run):
    sizes = ("sweep.osl=32",)
    old = run("old", around(median_ttft_ms=51, median_tpot_ms=0.97, p99_ttft_ms=900), *sizes)
    for path in orch.folder.glob("old/points/*"):
        path.write_text(path.read_text().replace('"method"', '"other"'))
    new = run(
        "new", around(median_ttft_ms=11, median_tpot_ms=2.26, p99_ttft_ms=500), *sizes, CHANGED
    )
    found = orch("compare", old, new, "--json").json
    verdicts = {c["metric"]: c["verdict"] for c in found["comparisons"]}
    assert verdicts["median_ttft_ms"] == verdicts["median_tpot_ms"] == "inconclusive"
    assert verdicts["p99_ttft_ms"] == "better"
    assert "the run old was measured by an older orch" in found["notes"][0]
    assert orch("compare", new, new, "--json").json["notes"] == []


def test_packing_is_a_difference(orch, run):
    small = ("prefill.parallel=TP4", "decode.parallel=TP4")
    a, b = (run(x, around(output_throughput=1), *small, f"packing={x}") for x in ("false", "true"))
    for command in ("compare", "diff"):
        found = orch(command, a, b, "--json").json["differences"]
        assert ("packing", "prefill-0+decode-0") in [(d["name"], d["b"]) for d in found]


def test_a_point_with_no_model_id_is_exported_under_its_runs(orch, run):
    raw = orch("export", run("a", [{}]), "--json").json["files"][1]
    assert "DeepSeek-R1" in json.loads((orch.folder / raw).read_text())["model_id"]


def test_a_run_that_was_cut_short_has_not_passed(orch, run):
    sweep = "sweep.concurrency=[32, 64]"
    whole = api.load_run(orch.folder / run("a", [{}, {"max_concurrency": 64}], sweep))
    cut = api.load_results(orch.folder / run("b", [{}], sweep))
    assert (whole.passed, cut.passed) == (True, False)
    assert len(api.compare(whole, cut, metrics="median_tpot_ms").comparisons) == 1


def test_a_server_that_is_15_times_slower_gets_a_verdict_from_one_repeat(orch, run):
    slow = {"median_tpot_ms": 1500, "output_throughput": 7, "p99_ttft_ms": 400}
    found = orch("compare", run("a", [{}]), run("b", [slow]), "--json").json
    verdicts = {c["metric"]: c["verdict"] for c in found["comparisons"]}
    assert verdicts["median_tpot_ms"] == verdicts["output_throughput"] == "worse"
    assert verdicts["p99_ttft_ms"] == "inconclusive"  # A tail can be four times as long by chance.
    assert "the topology did not cause this change" in orch("compare", "a", "b").out


@pytest.mark.parametrize("rate", [74, 126])
def test_a_change_is_not_credited_to_a_topology_that_did_not_change(orch, run, rate):
    a, b = run("a", around(output_throughput=100)), run("b", around(output_throughput=rate))
    (found,) = api.compare(
        orch.folder / a, orch.folder / b, metrics="output_throughput"
    ).comparisons
    assert (found.verdict, found.to_settle) == ("inconclusive", "more launches")
    said = orch("compare", a, b).out
    assert "It may be the noise between launches" in said
    assert "covers only the noise between its repeats" in said


@pytest.mark.skipif(not SAME_TWICE.exists(), reason="needs the shared recordings")
def test_two_real_launches_of_one_topology_are_neither_better_nor_worse():
    for a, b in ("ab", "ba"):
        outcome = api.compare(SAME_TWICE / a, SAME_TWICE / b)
        assert {comparison.verdict for comparison in outcome.comparisons} == {"inconclusive"}


@pytest.mark.parametrize("layout", ["folders", "one folder"])
def test_launches_are_the_unit_of_noise(orch, run, layout):
    """Twelve repeats would prove a change here, but they come from only four launches."""
    for side, rates in (("a", (95, 105)), ("b", (105, 116))):
        launches = [around(output_throughput=rate) for rate in rates]
        if layout == "folders":
            for number, points in enumerate(launches):
                run(f"{side}/{number}", points, f"env.SIDE={side}")
        else:
            points = [p | {"launch": str(n)} for n, launch in enumerate(launches) for p in launch]
            run(side, points, f"env.SIDE={side}")
    (found,) = orch("compare", "a", "b", "--metric", "output_throughput", "--json").json[
        "comparisons"
    ]
    assert (found["repeats"], found["launches"]) == ([6, 6], [2, 2])
    assert (found["verdict"], found["interval_covers"]) == ("inconclusive", "launches")
    assert "more launches" in found["to_settle"]


def test_the_hidden_files_that_macos_adds_are_ignored(orch, run):
    folder = orch.folder / run("a", around(output_throughput=100))
    for path in list(folder.rglob("*.json")):
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07Mac OS X")
    orch("report", "a")
    orch("export", "a")
    (folder / "export" / "._agg.json").write_bytes(b"\x00\x05\x16\x07Mac OS X")
    assert orch("compare", "a/export", "a", "--json").json["comparisons"][0]["repeats"] == [3, 3]


def test_a_tpot_that_an_older_orch_timed_otherwise_gets_no_verdict(orch, run):
    older = run("a", [point | {"held": 300} for point in around(median_tpot_ms=9.2)])
    newer = [point | {"held": 300, "bundled": 0} for point in around(median_tpot_ms=10)]
    found = orch("compare", older, run("b", newer, CHANGED), "--json").json["comparisons"]
    assert [(c["metric"], c["to_settle"]) for c in found if c["verdict"] != "same"] == [
        ("median_tpot_ms", "measure again")
    ]
