"""Searches, on simulated engines behind the real router."""

import json
import signal
import socket

import pytest

from tests.support.system import eventually

TINY = ("--sim", "--osl", "2", "--warmups", "0", "--no-canary", "--no-preflight")
TP8 = "dsr1-fp4-disagg-tp8"
CRASHING = "{name: crashing, decode.env.ORCH_SIM_FAULT: crash-on-load}"


@pytest.fixture
def local(orch):
    orch.write_cluster(env={"ORCH_SIM_PAUSES": str(orch.folder / "pauses")})
    return orch


@pytest.mark.real
def test_it_follows_the_bottleneck_with_its_workers_loaded(local):
    # Each prompt holds a prefill worker for a quarter of a second, and all else is quick.
    slow = ("--isl", "512", "--set", "prefill.env.ORCH_SIM_FAULT=slow-prefill")
    short = ("--conc", "2,8", "--set", "sweep.prompts_per_stream=3")
    result = local("tune", TP8, *TINY, *slow, *short, "--gpus", "24", "--json").json
    assert [trial["name"] for trial in result["trials"]] == ["1P1D", "2P1D"]
    assert (result["best"]["prefill_workers"], result["loads"]) == (2, 3)
    second = result["trials"][1]
    assert second["predicted_tput_per_gpu"] == pytest.approx(second["tput_per_gpu"], rel=0.2)


def test_it_keeps_the_workers_that_it_can_and_writes_the_winner(local):
    search = ("--isl", "8", "--conc", "2", "--gpus", "16", "--vary", "decode.mtp=0,1")
    hosts = ("--hosts", ",".join(local.hosts[:2]))
    result = local("tune", TP8, *TINY, *search, *hosts, "--out", "t", "--json").json
    assert [x["name"] for x in result["trials"]] == ["decode.mtp=0/1P1D", "decode.mtp=1/1P1D"]
    assert result["loads"] == 3
    best = result["best"]
    assert best["tput_per_gpu"] == max(trial["tput_per_gpu"] for trial in result["trials"])
    differences = local("diff", best["topology"], f"t/{best['name']}", "--json").json["differences"]
    assert [each["name"] for each in differences] == ["concurrency"]
    assert local.processes() == []

    again = ("tune", "--resume", "--out", "t", "--json")
    assert local(*again).json["trials"] == result["trials"]
    assert "holds another run" in local(*again, "--osl", "3", code=2).err
    assert "holds a search" in local("run", "--resume", "--out", "t", code=2).err
    missed = local(*again, "--slo", "ttft:1", code=3).json
    assert missed["best"] is None
    assert "No entry meets the SLO. The closest is" in missed["conclusion"]
    assert "best.yaml was removed, because no layout meets this SLO." in missed["account"]
    assert not (local.folder / "t" / "best.yaml").exists()


def test_a_tag_stays_with_the_search_and_not_with_its_winner(local):
    search = ("--isl", "8", "--conc", "2", "--gpus", "16", "--tag", "golden", "--out", "t")
    local("tune", TP8, *TINY, *search)
    assert "1P1D" in local("runs", "--tag", "golden").out
    assert "golden" not in (local.folder / "t" / "best.yaml").read_text()


def test_entries_run_side_by_side_and_one_that_crashes_stops_no_other(local):
    local.write("s.yaml", f"extends: {TP8}\nvariants:\n- {{name: sound}}\n- {CRASHING}\n")
    ended = local("tune", "s.yaml", *TINY, "--isl", "8", "--conc", "1", "--gpus", "16", "--json")
    assert ended.json["best"]["name"] == "sound/1P1D"
    assert "Not enough memory" in ended.json["failures"]["crashing/1P1D"]
    assert "lane 2: Trial" in ended.err
    assert local.processes() == []


def test_an_unreachable_host_is_passed_over_and_a_trial_that_needs_it_is_missed(ssh_orch, sshd):
    orch, first = ssh_orch, sshd.cluster["hosts"][0]
    closed = f"{first.rpartition('.')[0]}.200"
    shapes = "[{name: small}, {name: wide, server.parallel: TP16}]"
    orch.write("s.yaml", f"{{model: org/model, server: {{parallel: TP8}}, variants: {shapes}}}")
    search = ("tune", "s.yaml", *TINY, "--isl", "8", "--conc", "1", "--hosts", f"{closed},{first}")
    with socket.socket() as refusing:
        refusing.bind((closed, sshd.port))  # It never listens, so SSH cannot connect.
        result = orch(*search, "--json", code=3).json
        assert f"these hosts were skipped: {closed}" in orch(*search, "--entry", "small").err
    assert (result["best"]["name"], list(result["missing"])) == ("small/server", ["wide/server"])


def test_a_search_that_was_killed_goes_on_with_its_points_and_its_workers(local):
    pause = local.write("pauses/sweep", "")
    small = ("--isl", "8", "--conc", "4,8", "--gpus", "16", "--out", "t")
    killed = local.start("tune", TP8, *TINY, *small)
    local.wait_for_log("", "Paused: sweep")
    killed.send_signal(signal.SIGKILL)
    eventually(lambda: killed.poll() is not None)
    first = (local.folder / "t/1P1D/points/isl8-osl2-conc4-r1.json").read_text()
    pause.unlink()
    resumed = local("tune", "--resume", "--out", "t", "--json")
    assert "nothing has changed" in resumed.err
    assert resumed.json["best"]["decode_workers"] == 1
    assert (local.folder / "t/1P1D/points/isl8-osl2-conc4-r1.json").read_text() == first
    assert local.processes() == []


def test_a_budget_ends_it_even_within_a_launch(local):
    local.write("pauses/load", "")
    result = local("tune", TP8, *TINY, "--budget", "1s", "--out", "t", "--json", code=3).json
    assert (
        "The time budget ran out. With --resume, the search continues with 1P1D."
        in result["account"]
    )
    assert json.loads((local.folder / "t" / "tune.json").read_text())["trials"]
    assert local.processes() == []
