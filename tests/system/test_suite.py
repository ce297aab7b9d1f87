"""Suites, on simulated engines behind the real router."""

import json
import shutil
import signal

import pytest

from tests.support.lm_eval import with_lm_eval
from tests.support.system import eventually

TINY = ("--isl", "8", "--osl", "2", "--warmups", "0", "--no-canary")


def write_suite(orch, text):
    orch.write("s.yaml", f"extends: dsr1-fp4-disagg-tp8\nsweep: {{concurrency: 2}}\n{text}")


@pytest.fixture
def local(orch):
    orch.write_cluster()
    return orch


def worker_starts(folder):
    """From the workers' own logs."""
    logs = [*folder.rglob("logs*/prefill*.log"), *folder.rglob("logs*/decode*.log")]
    return len({log.read_text().splitlines()[0] for log in logs})


@pytest.mark.real
def test_the_shipped_suite_starts_as_many_workers_as_its_plan_says(local):
    suite = ("dsr1-fp4-suite", "--hosts", ",".join(local.hosts[:3]), "--json")
    plan = local("plan", *suite).json
    assert sum(len(run["concurrency"]) for run in plan["runs"]) == 76
    assert plan["loads"] <= 22

    # One request at a set rate for each point, which leaves the launch lines as they are.
    one = ("--num-prompts", "1", "--request-rate", "1000", "--no-preflight")
    result = local("run", *suite, "--sim", *TINY, *one, "--out", "run").json
    assert [point["completed"] for point in result["points"]] == [1] * 76
    assert worker_starts(local.folder / "run") == plan["loads"]
    for run in plan["runs"]:
        ran = json.loads((local.folder / "run" / run["name"] / "run.json").read_text())
        for stored, planned in zip(ran["plan"]["processes"], run["processes"], strict=True):
            assert {key: stored[key] for key in planned} == planned
    assert len(local("export", "run", "--json").json["files"]) == 1 + 2 * 76
    assert local.processes() == []


def test_it_carries_on_past_a_failed_entry_and_resumes_with_that_alone(local):
    entries = "variants: [{name: a}, {name: b, decode.env.%s}, {name: c, decode.mtp: 1}]"
    write_suite(local, entries % "ORCH_SIM_FAULT: crash-on-load")
    run = ("run", "s.yaml", "--sim", *TINY, "--hosts", ",".join(local.hosts[:2]))
    first = local(*run, "--json", code=1).json
    assert [point["entry"] for point in first["points"]] == ["a", "c"]
    assert "Not enough memory" in first["failures"]["b"]
    assert worker_starts(local.folder / "results") == 4
    with open(first["report"]) as report:
        assert "Entries that failed" in report.read()

    assert local(*run, "--resume", "--entry", "a", "--json", code=1).json["failures"].keys() == {
        "b"
    }
    assert "sweep.osl was 2" in local(*run, "--resume", "--osl", "3", code=2).err

    write_suite(local, entries % "MENDED: 1")
    second = local(*run, "--resume", "--json").json
    assert [point["entry"] for point in second["points"]] == ["a", "b", "c"]
    assert (second["points"][::2], second["failures"]) == (first["points"], {})
    assert local.processes() == []


def test_an_evaluated_suite_announces_its_loads_and_the_warnings_of_each_entry(local):
    """Each entry has another benchmark-only setting, so it is launched twice and has a note."""
    entries = "[{name: a, env.SGLANG_SIMULATE_ACC_LEN: 2}, {name: b, flags.load-format: dummy}]"
    head = "extends: dsr1-fp8-h200\nmode: throughput\nsweep: {concurrency: 2}"
    local.write("s.yaml", f"{head}\nvariants: {entries}")
    run = ("run", "s.yaml", "--sim", "--eval", *TINY, "--hosts", local.hosts[0], "--out", "run")
    said = with_lm_eval(local)(*run).err
    logs = (local.folder / "run").rglob("logs*/server*.log")
    assert len({log.read_text().splitlines()[0] for log in logs}) == 4
    assert "with 4 model loads" in said
    assert ("SGLANG_SIMULATE_ACC_LEN" in said, "load-format" in said) == (True, True)
    assert "with 0 model loads" in local(*run, "--resume").err


def test_lanes_run_at_once_and_ctrl_c_takes_them_all_down(local):
    write_suite(local, f"matrix: {{decode.mtp: [0, 1]}}\nenv: {{ORCH_SIM_PAUSES: {local.folder}}}")
    (pause := local.folder / "load").touch()
    run = local.start("run", "s.yaml", "--sim", *TINY)
    eventually(
        lambda: sum("Paused" in x.read_text() for x in local.folder.glob("nodes/*/*/*/log")) == 4
    )
    run.send_signal(signal.SIGINT)
    local.finish(run, code=130)
    assert (local.processes(), list(local.home.glob("deployments/*"))) == ([], [])

    pause.unlink()
    result = local("run", "s.yaml", "--sim", *TINY)
    assert "lane 2: 3 of 3 processes are healthy" in result.err
    assert "report.html\nFor each point, and the settings that differ: orch compare " in result.out


def killed_while_loading(orch, workers, *arguments):
    (pause := orch.folder / "load").touch()
    run = orch.start(*arguments)
    logs = "nodes/*/*/*/log"
    eventually(lambda: sum("Paused" in x.read_text() for x in orch.folder.glob(logs)) == workers)
    run.kill()
    run.wait()
    pause.unlink()


def test_down_finds_every_lane_of_a_killed_run(local):
    write_suite(local, f"matrix: {{decode.mtp: [0, 1]}}\nenv: {{ORCH_SIM_PAUSES: {local.folder}}}")
    killed_while_loading(local, 4, "run", "s.yaml", "--sim", *TINY)
    assert "s.lane2 with decode.mtp=" in local("down").out
    assert local.processes() == []


@pytest.mark.real
def test_a_resumed_suite_clears_a_later_stage_off_the_hosts_that_it_needs(local):
    wide = f"{{name: wide, decode.workers: 2, env.ORCH_SIM_PAUSES: {local.folder}}}"
    write_suite(local, f"variants: [{{name: a}}, {{name: b, decode.mtp: 1}}, {wide}]")
    run = ("run", "s.yaml", "--sim", *TINY, "--out", "run")
    killed_while_loading(local, 3, *run)
    order = local("plan", "s.yaml", "--json").json["order"]
    shutil.rmtree(local.folder / "run" / next(x["name"] for x in order if x["lane"] == 2))
    assert len(local(*run, "--resume", "--json").json["points"]) == 3
    assert local.processes() == []


def test_a_resume_that_is_refused_leaves_the_workers_loaded(local):
    run = ("run", "dsr1-fp4-disagg", "--sim", "--out", "kept", "--set", "mode=accuracy")
    local(*run, "--keep", "--set", "env.ORCH_SIM_FAULT=garbage", code=3)
    said = local(*run, "--resume", "--isl", "99999", code=2).err
    assert "is still up" in said
    assert "did not start it" not in said
    assert {process["state"] for process in local.status().values()} == {"ready"}


def test_interleaved_variants_are_compared(local):
    slow = "{name: slow, decode.env.ORCH_SIM_FAULT: slow}"
    write_suite(local, f"variants: [{{name: usual}}, {slow}]\ninterleave: true")
    short = ("--isl", "8", "--osl", "60", "--num-prompts", "4", "--warmups", "0", "--no-canary")
    points = local("run", "s.yaml", "--sim", *short, "--repeat", "2", "--out", "ab", "--json").json[
        "points"
    ]
    points.sort(key=lambda point: point["benchmark_start_time_unix"])
    assert [point["entry"] for point in points] == ["usual", "slow", "slow", "usual"]
    (found,) = local("compare", "ab", "--metric", "median_e2el_ms", "--json").json["comparisons"]
    assert found["repeats"] == [2, 2]
    assert found["change"] > 0


def test_find_stops_below_the_concurrency_at_which_requests_queue(local):
    """Decode runs two requests at a time, each for 3 s, and a third waits for its first token."""
    narrow = "decode={limits: {max_running_requests: 2}, env: {ORCH_SIM_FAULT: slow}}"
    local("up", "dsr1-fp4-disagg-tp8", "--sim", "--set", narrow)
    short = (
        "--isl",
        "8",
        "--osl",
        "200",
        "--range-ratio",
        "1",
        "--num-prompts",
        "4",
        "--warmups",
        "0",
    )
    found = local(
        "sweep", "--conc", "4", "--find", "ttft:2000,at:p99", *short, "--no-canary", "--json"
    ).json
    assert (found["found"], [point["max_concurrency"] for point in found["points"]]) == (
        2,
        [2, 3, 4],
    )
