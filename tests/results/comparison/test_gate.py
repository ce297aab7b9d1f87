"""`orch compare --fail-on-regression` passes only if a regression is ruled out."""

import csv
import json
import random
import re

import pytest

from orchestrator import api
from orchestrator.results import Accuracy
from orchestrator.results.comparison.compare import compare
from orchestrator.results.comparison.criteria import Criteria
from orchestrator.results.store.run_folder import RunFolder
from scripts.benchmarks.gate import lognormal, made_up_run
from tests.support.runs import CHANGED, around, write_run

GATE = ("compare", "a", "b", "--fail-on-regression")


@pytest.fixture
def sides(orch):
    def write(a, b):
        write_run(orch.folder / "a", a)
        write_run(orch.folder / "b", b, CHANGED)

    return write


def throughputs(*values):
    return [{"output_throughput": value} for value in values]


def write_score(folder, score, **keys):
    keys = {"samples": 1319, "stderr": 0.012} | keys
    RunFolder(folder).write_accuracy(Accuracy("gsm8k", "match", score, None, True, 32, **keys))


def test_a_loss_of_22_percent_in_noisy_repeats_fails_and_the_doubt_is_named(orch, sides):
    noisy = (85, 100, 118)
    sides(throughputs(*noisy), throughputs(*(0.78 * value for value in noisy)))
    gate = orch(*GATE, "--json", code=3).json["gate"]
    (reason,) = gate["reasons"]
    assert not gate["passed"]
    assert "output_throughput is in doubt" in reason
    assert re.search(r"With \d+ more repeats on each side", reason)
    assert "--band" in gate["advice"]


def test_the_repeats_that_it_asks_for_are_the_fewest_that_decide(orch, sides):
    sides(throughputs(100), throughputs(100))
    (reason,) = api.compare(
        orch.folder / "a", orch.folder / "b", metrics="output_throughput", noise=0.1
    ).gate.reasons
    assert "With 6 more repeats" in reason  # 1.96 x 10% x sqrt(2 / n) is under -ln 0.9 from n = 7


@pytest.mark.parametrize(
    ("metric", "value", "options", "code"),
    [
        ("output_throughput", 96, [], 0),
        ("output_throughput", 95, [], 3),
        ("output_throughput", 96, ["--band", "3%"], 3),
        ("output_throughput", 85, ["--band", "20%"], 0),
        ("output_throughput", 150, [], 0),
        ("median_tpot_ms", 106, [], 3),
        ("median_ttft_ms", 130, [], 0),
        ("median_ttft_ms", 160, [], 3),
        ("median_ttft_ms", 130, ["--band", "median_ttft_ms=20%"], 3),
        ("p99_ttft_ms", 180, [], 0),
        ("p99_ttft_ms", 220, [], 3),
        ("p99_ttft_ms", 110, ["--metric", "p99_ttft_ms"], 3),
        ("p90_e2el_ms", 130, ["--band", "p90_e2el_ms=20%"], 3),
        ("joules_per_total_token", 300, [], 0),
    ],
)
def test_a_certain_loss_fails_from_its_metrics_limit(orch, sides, metric, value, options, code):
    sides(around(**{metric: 100}), around(**{metric: value}))
    gate = orch(*GATE, *options, "--json", code=code).json["gate"]
    assert gate["passed"] == (code == 0)
    assert all(metric in reason for reason in gate["reasons"])


def test_a_band_that_the_user_gives_must_be_ruled_out(orch, sides):
    sides(throughputs(98, 100, 102), throughputs(98, 100, 102))
    assert "rule out a loss of over 10%" in orch(*GATE).out
    assert "a loss of 3% is not ruled out" in orch(*GATE, "--band", "3%", code=3).out


@pytest.mark.parametrize(("tail_ms", "passes"), [(220, True), (240, False)])
def test_the_noisy_metrics_share_one_risk_of_a_false_alarm(orch, sides, tail_ms, passes):
    """At this noise, one metric alone is proven worse from 200 ms, and one of three from 234."""
    sides([{"p99_ttft_ms": 100}], [{"p99_ttft_ms": tail_ms}])
    outcome = api.compare(
        orch.folder / "a", orch.folder / "b", noise={"": 0.001, "p99_ttft_ms": 0.25}
    )
    assert {row.metric for row in outcome.comparisons if row.verdict == "worse"} == {"p99_ttft_ms"}
    assert outcome.passes_gate == passes


def test_equal_figures_prove_nothing_if_the_sides_timed_them_differently(orch, sides):
    repeats = around(median_tpot_ms=100)
    sides(repeats, [repeat | {"bundled": 320} for repeat in repeats])
    (reason,) = orch(*GATE, "--json", code=3).json["gate"]["reasons"]
    assert "median_tpot_ms is in doubt" in reason
    assert "the two sides were measured differently" in reason


def test_a_gate_with_nothing_to_judge_fails(orch, sides):
    unmeasured = [{"median_tpot_ms": 0}] * 2
    sides(unmeasured, unmeasured)
    orch(*GATE, "--metric", "median_tpot_ms", code=3)
    orch(*GATE, "--metric", "accuracy", code=3)


@pytest.mark.slow
def test_at_the_noise_of_real_nights_equal_servers_pass_and_a_loss_of_10_percent_does_not():
    chance, noise = random.Random(0), (lognormal(0.015, 0.15, 0.35), lognormal(0, 0, 0), 3)

    def passes(loss):
        a, b = made_up_run(chance, *noise, 0), made_up_run(chance, *noise, loss)
        return compare(a, b, Criteria()).passes_gate

    assert sum(passes(0) for _ in range(100)) >= 95
    assert not any(passes(0.1) for _ in range(50))


@pytest.mark.parametrize("keys", [{}, {"stderr": None}], ids=["today", "stored without its error"])
def test_a_fall_in_accuracy_fails_and_is_shown_everywhere(orch, sides, keys):
    sides(around(output_throughput=100), around(output_throughput=100))
    write_score(orch.folder / "a", 0.75, **keys)
    write_score(orch.folder / "b", 0.51, **keys)
    found = orch(*GATE, "--band", "50%", "--json", "--markdown", code=3).json
    (row,) = (row for row in found["comparisons"] if row["metric"] == "accuracy")
    assert (row["a"], row["b"], row["verdict"]) == (0.75, 0.51, "worse")
    assert row["low"] < -0.32 < row["high"] < -0.25
    assert found["gate"]["reasons"] == ["gsm8k: accuracy changed by -32.0%, from 0.75 to 0.51."]
    assert "| gsm8k | accuracy | 0.75 | 0.51 | -32.0% |" in found["markdown"]
    verdict, gate, *_ = found["markdown"].split("\n\n")
    assert verdict == "**B is worse than A, in accuracy (-32.0%).**"
    assert gate.startswith("**The gate fails")

    page = api.report(orch.folder / "a", orch.folder / "b", out=orch.folder).read_text()
    assert re.search(r">gsm8k</td></tr>\s*<tr>\s*<td>Accuracy</td>", page)
    table, _, aggregate, *_ = api.export(orch.folder / "b")
    rows = csv.DictReader(table.read_text("utf-8-sig").splitlines())
    assert {(row["accuracy"], row["accuracy_task"]) for row in rows} == {("0.51", "gsm8k")}
    assert json.loads(aggregate.read_text())["accuracy"] == 0.51


@pytest.mark.parametrize(
    ("a", "b", "keys", "said"),
    [
        (0.75, 0.74, {}, "The gate passes"),
        (0.75, 0.0, {}, "changed by -100.0%"),
        (0.75, 0.75, {"samples": 100, "stderr": 0.043}, "With about 300 samples"),
        (1.0, 1.0, {"samples": 5, "stderr": 0.0}, "is in doubt"),
        (0.2, 0.4, {"higher_is_better": False}, "changed by +100.0%"),
    ],
)
def test_two_evaluations_are_compared_without_any_point(orch, sides, a, b, keys, said):
    sides([], [])
    write_score(orch.folder / "a", a, **keys)
    write_score(orch.folder / "b", b, **keys)
    assert said in orch(*GATE, code=0 if "passes" in said else 3).out
    (table,) = api.export(orch.folder / "b")
    assert "gsm8k" in table.read_text()


def test_a_score_that_b_lacks_fails_the_gate(orch, sides):
    sides([{}, {}], [{}, {}])
    write_score(orch.folder / "a", 0.75)
    assert "lacks an accuracy score on gsm8k" in orch(*GATE, code=3).out
    orch(*GATE, "--metric", "output_throughput")
