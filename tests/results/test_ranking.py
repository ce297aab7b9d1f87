import csv
import io

from orchestrator import api
from orchestrator.results import SuiteRecord
from orchestrator.results.store.run_folder import RunFolder
from tests.support.runs import write_run

SLO = "sweep.slo=p99_ttft:500"


def at(concurrency, throughput, ttft=100, **more):
    keys = {"total_token_throughput": 16 * throughput, "p99_ttft_ms": ttft}
    return {"max_concurrency": concurrency, **keys, **more}


def study(folder, *changes, **entries):
    for name, points in entries.items():
        write_run(folder / name, points, *changes, name=name)
    return api.rank(folder)


def test_each_entry_stands_by_its_best_point_within_the_slo(tmp_path):
    (ranking,) = study(
        tmp_path,
        SLO,
        fast=[at(8, 100), at(16, 900, ttft=501)],
        steady=[at(8, 90), at(16, 150)],
        broken=[at(8, 999, verdict="invalid", reasons=["it talks nonsense"])],
        slow=[at(8, 500, ttft=700)],
    )
    entries = ranking.as_json()["entries"]
    assert [(x["name"], x["meets_slo"], x["tput_per_gpu"], x["held_by"]) for x in entries] == [
        ("steady", True, 150, "no higher concurrency was measured"),
        ("fast", True, 100, "at concurrency 16, p99 TTFT is 501 ms"),
        ("slow", False, 500, "at concurrency 8, p99 TTFT is 700 ms"),
        ("broken", False, None, "at concurrency 8, the point is invalid: it talks nonsense"),
    ]
    assert ranking.is_clear is None
    assert "may be noise. Measure with --repeat 2" in ranking.conclusion


def test_a_lead_is_clear_only_beyond_the_noise(tmp_path):
    second = [at(8, 100), at(8, 102), at(8, 98)]
    (near,) = study(tmp_path / "near", a=[at(8, 101), at(8, 104), at(8, 99)], b=second)
    (far,) = study(tmp_path / "far", a=[at(8, 120), at(8, 122), at(8, 118)], b=second)
    assert (near.is_clear, far.is_clear) == (False, True)


def test_where_nothing_meets_the_slo_the_nearest_is_named_with_its_limit(tmp_path):
    limit = {"stage": "prefill", "cause": "compute", "evidence": "It is short of compute."}
    (ranking,) = study(tmp_path, SLO, a=[at(8, 9, ttft=900)], b=[at(4, 5, 600, bottleneck=limit)])
    assert not ranking.winner
    assert (
        "closest is b: at concurrency 4, p99 TTFT is 600 ms. At that point, prefill is the "
        "bottleneck" in ranking.conclusion
    )


def test_another_model_or_workload_has_its_own_ranking_and_front(tmp_path):
    for name, change in {"a": "sweep.seed=1", "b": "model=org/other", "c": "sweep.osl=7"}.items():
        write_run(tmp_path / name, [at(8, 100)], change, name=name)
    assert len(api.rank(tmp_path)) == 3
    assert api.report(tmp_path).read_text().count("<h2>Throughput and latency") == 3


def test_the_report_draws_an_slo_that_is_given_afterwards(tmp_path, orch):
    study(tmp_path / "s", a=[at(8, 100, median_tpot_ms=10), at(16, 200, ttft=900)])
    slo = "p99_ttft:500,median_interactivity:40"
    assert orch("report", "s", "--slo", slo, "--json").json["rankings"][0]["winner"] == "a"
    page = (tmp_path / "s" / "report.html").read_text()
    assert "within the SLO is 100 tokens/s per GPU, at concurrency 8" in page
    front, ttft, tpot = page.split('<figure class="chart">')[1:]
    # The axes end at 100 tokens/s per user, 1,000 ms and 100 ms, and y is measured from the top.
    assert '<line class="guide" x1="40.0%"' in front
    assert '<line class="guide" x2="100%" y1="50.0%"' in ttft
    assert '<line class="guide" x2="100%" y1="75.0%"' in tpot
    assert "p99 TTFT, ms" in ttft
    assert "--slo" in orch("report", "s", "--slo", "ttft", code=2).err


def test_the_csv_has_the_axes_and_goodput(tmp_path):
    entry, root = ["wide", "decode.mtp=1", "isl=64"], RunFolder(tmp_path)
    write_run(root.entry(entry).path, [at(8, 100, **{"request_goodput:": 2.5})], SLO)
    root.write_suite(SuiteRecord("suite", [entry]))
    (row,) = csv.DictReader(io.StringIO(api.export(tmp_path)[0].read_text("utf-8-sig")))
    keys = ("variant", "decode.mtp", "request_goodput", "meets_slo")
    assert [row[key] for key in keys] == ["wide", "1", "2.5", "True"]


def test_the_conclusion_gives_the_winners_latency_and_any_doubt(tmp_path):
    doubt = {"verdict": "unverified", "reasons": ["the canary is off"]}
    (ranking,) = study(tmp_path, SLO, only=[at(8, 100, ttft=321, **doubt)])
    assert ranking.conclusion.endswith(
        "where p99 TTFT is 321 ms. That point is unverified: the canary is off."
    )
