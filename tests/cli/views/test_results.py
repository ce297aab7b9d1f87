"""What the terminal shows of a run or a suite that has finished."""

import pytest

from orchestrator import api
from orchestrator.cli.views.entry_names import EntryNames
from orchestrator.cli.views.results import print_run, print_suite
from orchestrator.results.schema.records import SuiteRecord
from orchestrator.results.store.run_folder import RunFolder
from tests.support.runs import CHANGED, around, write_run

IDLE = {"stage": "none", "cause": "unsaturated", "evidence": "Idle.", "advice": "Try a higher one."}
FULL = {"stage": "decode", "cause": "kv-full", "evidence": "Full.", "advice": "Add a worker."}


@pytest.fixture
def show(tmp_path, capfd):
    def show(points, *overrides):
        levels = ",".join(dict.fromkeys(str(point["max_concurrency"]) for point in points))
        write_run(tmp_path, points, f"sweep.concurrency={levels}", *overrides)
        print_run(api.load_run(tmp_path), None)
        return [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]

    return show


def at(concurrency, **keys):
    return {"max_concurrency": concurrency, "total_token_throughput": 16 * concurrency, **keys}


def test_repeats_are_one_row_with_one_bottleneck_and_only_the_top_level_gets_advice(show):
    lines = show([at(concurrency, bottleneck=IDLE) for concurrency in (8, 16, 32) * 2])
    assert [line.split()[0] for line in lines if "640/640" in line] == ["8", "16", "32"]
    assert "at 8, 16: nothing is saturated" in lines
    answer = lines.index("The best throughput is 32.0 tokens/s per GPU, at concurrency 32.")
    assert lines[answer + 1 : answer + 3] == ["at 32: nothing is saturated. Idle.", IDLE["advice"]]
    assert lines.count(IDLE["advice"]) == 1


def test_the_table_shows_the_statistic_that_the_slo_names(show):
    points = [at(8, p99_ttft_ms=250, bottleneck=IDLE), at(16, p99_ttft_ms=750, bottleneck=FULL)]
    lines = show(points, "sweep.slo=p99_ttft:500")
    assert "conc done tok/s per GPU per user p99 ms p50 ms SLO verdict" in lines
    assert "8 320/320 100 8.0 10.0 250 100 yes valid" in lines
    assert "16 320/320 100 16.0 10.0 750 100 no valid" in lines
    assert "at 16: decode is the bottleneck. Full." in lines
    assert IDLE["advice"] not in lines


def test_a_failed_point_has_no_throughput_and_nothing_advises_more_traffic(show):
    nothing = {"completed": 0, "output_throughput": 0, "total_token_throughput": 0}
    lines = show([at(8, bottleneck=IDLE), at(16, verdict="invalid", reasons=["lost"], **nothing)])
    assert any(line.startswith("16 0/320 - - - ") for line in lines)
    assert "This run failed at concurrency 16." in lines
    assert IDLE["advice"] not in lines


def test_a_garbled_answer_is_quoted_once(show):
    reasons = [f'the canary failed: {count} of 4 were bad. "Q" got zz{count}' for count in (2, 3)]
    points = [
        at(n, verdict="invalid", reasons=[why]) for n, why in zip((8, 16), reasons, strict=True)
    ]
    quotes = [line for line in show(points) if "zz" in line]
    assert quotes == [f"invalid at 16 (and similar at 8): {reasons[1]}"]


def test_two_variants_end_with_their_verdict_and_no_ranking_contradicts_it(tmp_path, capfd):
    settings = ("sweep.concurrency=32", "sweep.repeat=3")
    write_run(tmp_path / "old", around(total_token_throughput=100), *settings, name="old")
    write_run(tmp_path / "new", around(total_token_throughput=101), *settings, CHANGED, name="new")
    RunFolder(tmp_path).write_suite(SuiteRecord(name="s", entries=[("old",), ("new",)]))
    print_suite(api.load_results(tmp_path), api.rank(tmp_path), api.compare(tmp_path), None)
    said = capfd.readouterr().out
    assert "\n\nnew performs the same as old.\n" in said
    assert "Ranking" not in said
    assert said.endswith(f"orch compare {tmp_path}\n")


def test_long_entry_names_keep_only_their_values(capfd):
    long = [f"a/decode.flags.page-size={size}/decode.mtp=1" for size in (16, 64)]
    names = EntryNames([*long, "b/isl=8"])
    assert [names[name] for name in (*long, "b/isl=8")] == ["[a/16/1]", "[a/64/1]", "b/isl=8"]
    names.print_legend()
    assert "[name / decode.flags.page-size / decode.mtp" in capfd.readouterr().out
    assert EntryNames(["decode.mtp=0", "decode.mtp=1"])["decode.mtp=0"] == "decode.mtp=0"
    assert EntryNames(long).shorten_in(f"{long[0]} beats {long[1]}.") == "[16] beats [64]."
