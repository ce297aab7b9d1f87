"""Past runs, by their names and tags."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.results import Accuracy, SuiteRecord
from orchestrator.results.schema.records import TuneRecord
from orchestrator.results.store.index import add_to_index
from orchestrator.results.store.run_folder import RunFolder
from tests.support.reports import text_of
from tests.support.runs import write_run

DAY = 86_400
GATE = ("compare", "nightly", "--fail-on-regression")


@pytest.fixture
def night(orch, tmp_path_factory):
    """Writes a run far from the working folder."""
    elsewhere = tmp_path_factory.mktemp("elsewhere")

    def night(number, throughput, *changes, name="nightly", simulated=False, **keys):
        keys |= {"benchmark_start_time_unix": 1.7e9 + number * DAY}
        points = [keys | {"total_token_throughput": 16 * throughput + x} for x in (-1, 0, 1)]
        folder = elsewhere / f"{9 - number}"
        write_run(folder, points, "sweep.concurrency=32", *changes, name=name, simulated=simulated)
        add_to_index(orch.home, folder)
        return str(folder)

    return night


def listed(orch, *options):
    return orch("runs", "--json", *options).json["runs"]


def test_they_are_listed_from_the_newest_and_filtered(orch, night):
    assert "No run is known" in orch("runs").out
    night(1, 100, "sweep.tags=golden,rocm7")
    gone, _ = night(2, 100), night(3, 500, name="other", verdict="invalid")
    shutil.rmtree(gone)
    write_run(orch.folder / "results" / "earlier", [], name="begun")
    begun, other, first = sorted(listed(orch), key=lambda run: run["name"] != "begun")
    assert first["tput_per_gpu"] == pytest.approx((1599 * 1600 * 1601) ** (1 / 3) / 16, rel=1e-12)
    assert (first["concurrency"], first["verdict"]) == (32, "valid")
    assert first["layout"] == "prefill 1 x TP8, decode 1 x TP8"
    assert (other["tput_per_gpu"], other["verdict"]) == (None, "invalid")
    assert begun["verdict"] == "unfinished"
    assert listed(orch, "--tag", "golden") == listed(orch, "--name", "night") == [first]
    assert re.search(
        r"2023-11-1\d .* nightly #golden .* 100.* per GPU at conc 32 +valid", orch("runs").out
    )


def test_a_run_that_crashed_while_loading_has_failed(orch):
    write_run(orch.folder / "results" / "crashed", [], name="crashed")
    orch.write("results/crashed/logs/diagnosis.txt", "error: decode-0 exited with status 1\n")
    assert [run["verdict"] for run in listed(orch)] == ["failed"]


def test_a_damaged_run_hides_no_other(orch, night):
    night(1, 100)
    orch.write("results/bad/run.json", "{")
    result = orch("runs", "--json")
    assert len(result.json["runs"]) == 1
    assert "bad/run.json cannot be read" in result.err


def test_a_name_stands_for_its_last_two_sound_runs(orch, night):
    golden = night(1, 120, "sweep.tags=golden")
    assert "has no baseline" in orch("compare", "nightly", code=2).err
    good = night(2, 100)
    night(3, 1, verdict="invalid")
    night(4, 1, simulated=True)
    last = night(5, 80)
    last_two = orch("compare", "nightly", "--json").json
    assert (last_two["a"], last_two["b"]) == (good, last)
    fixed = orch("compare", "golden", "nightly", "--json").json
    assert (fixed["a"], fixed["b"]) == (golden, last)
    assert '"nightly"' in orch("compare", "nigthly", code=2).err


def test_the_report_of_a_name_has_its_trend(orch, night):
    for number, throughput in enumerate((100, 110, 90)):
        night(number, throughput, verdict="invalid" if number == 1 else "valid")
    orch("report", "nightly")
    page = text_of((orch.folder / "report.html").read_text())
    assert "Trend of nightly" in page
    # The folders are named 9, 8 and 7, and the table has the newest run first.
    assert re.search(r"7 passed \S+ \S+ 90.0 -10.0% 8 failed .* 9 passed \S+ \S+ 100 ", page)


def test_a_baseline_is_of_the_same_deployment_and_has_every_point(orch, night):
    full = night(1, 100, "sweep.tags=ci")
    night(2, 100, "sweep.tags=ci", "sweep.concurrency=4", max_concurrency=4)
    night(3, 1, "sweep.tags=ci", name="other")
    night(4, 50, "sweep.tags=ci")
    assert orch("compare", "ci", "--json").json["a"] == full


def test_a_damaged_last_night_does_not_pass_the_gate(orch, night):
    night(1, 100), night(2, 100)
    next(Path(night(3, 50)).glob("points/*")).write_text("{")
    assert "cannot be read" in orch("compare", "nightly", "--fail-on-regression", code=1).err


def test_the_baseline_is_the_last_run_that_passed_until_another_is_accepted(orch, night):
    first = night(1, 100)
    assert f"{first} became the baseline" in orch(*GATE).out
    good = night(2, 99)
    assert orch(*GATE, "--json").json["a"] == first
    for number in (3, 4):
        slow = night(number, 80)
        result = orch(*GATE, "--json", code=3)
        assert (result.json["a"], result.json["b"]) == (good, slow)
    assert "orch compare nightly --accept" in result.err

    assert orch("compare", "nightly", "--accept", "--json").json["accepted"] == slow
    assert "was accepted as the baseline" in orch(*GATE).out
    night(5, 80)
    assert orch(*GATE, "--json").json["a"] == slow
    orch("compare", good, "--accept")
    assert orch(*GATE, "--json", code=3).json["a"] == good


def test_the_gate_remembers_slow_nights_on_which_it_was_not_asked(orch, night):
    good, _, _ = night(1, 100), night(2, 80), night(3, 80)
    assert orch(*GATE, "--json", code=3).json["a"] == good


def test_an_invalid_run_never_becomes_the_baseline(orch, night):
    night(1, 100, verdict="invalid", reasons=["it talked nonsense"])
    assert "it talked nonsense" in orch(*GATE, code=3).out
    assert "cannot be a baseline" in orch("compare", "nightly", "--accept", code=2).err
    second = night(2, 100)
    assert f"{second} became the baseline" in orch(*GATE).out


def test_each_workload_has_a_baseline_of_its_own(orch, night):
    good = night(1, 100)
    night(2, 10, "sweep.isl=64")
    assert "became the baseline" in orch(*GATE).out
    night(3, 80)
    assert orch(*GATE, "--json", code=3).json["a"] == good


@pytest.mark.parametrize("kind", ["profile", "older profile", "search", "rehearsal", "evaluation"])
def test_only_a_real_sweep_counts_as_the_last_run(orch, night, kind):
    good, slow = night(1, 100), night(2, 80)
    profiled = {"verdict": "invalid", "reasons": ["profiled"], "reason_codes": ["profiled"]}
    keys = profiled if kind == "older profile" else {}
    other = RunFolder(Path(night(3, 100, simulated=kind == "rehearsal", **keys)))
    if kind == "profile":
        other.write_run(replace(other.read_run(), is_profile=True))
    elif kind == "evaluation":
        shutil.rmtree(other.path / "points")
        other.write_accuracy(Accuracy("gsm8k", "exact_match", 0.9, None, True, 32))
    elif kind == "search":
        search = RunFolder(orch.folder / "results" / "search")
        shutil.move(other.path, search.entry(["1P1D"]).path)
        search.write_suite(SuiteRecord("nightly", [["1P1D"]]))
        search.write_tuning(TuneRecord())
    found = orch(*GATE, "--json", code=3).json
    assert (found["a"], found["b"]) == (good, slow)


def test_a_night_whose_launch_failed_does_not_pass_as_the_night_before(orch, night):
    night(1, 100), night(2, 100)
    crashed = orch.write("crashed/request.json", "{}").parent
    add_to_index(orch.home, crashed, "nightly", "run")
    assert f"in {crashed}, has no results" in orch(*GATE, code=2).err


def test_evaluations_in_folders_of_their_own_are_gated_by_name(orch, night):
    for number, score in enumerate((0.95, 0.70)):
        folder = RunFolder(write_run(orch.folder / f"results/{number}", [], name="nightly"))
        folder.write_accuracy(Accuracy("gsm8k", "match", score, None, True, 32, samples=1319))
        os.utime(folder.path / "run.json", (number, number))
    night(1, 100, simulated=True), night(2, 100, simulated=True)
    assert "--metric accuracy" in orch(*GATE).out
    assert "accuracy changed by -26.3%" in orch(*GATE, "--metric", "accuracy", code=3).out
