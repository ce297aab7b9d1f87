"""`orch up` on a deployment that is up."""

import os
import shutil
import signal

import pytest

from tests.support.cli import SHORT
from tests.support.plans import HEADLINE
from tests.support.system import eventually, is_running

TP8 = "dsr1-fp4-disagg-tp8"


@pytest.fixture
def up(orch):
    """Gives what it said, and the names of the processes whose pid is new."""
    orch.write_cluster()
    known = set()

    def up(*changes, options=()):
        sets = (word for change in changes for word in ("--set", change))
        result = orch("up", TP8, "--sim", "--json", *sets, *options)
        new = {p["name"]: p["pid"] for p in result.json["processes"] if p["pid"] not in known}
        known.update(new.values())
        up.pids |= new
        return result.err, list(new)

    up.pids = {}
    return up


def test_only_what_changed_or_died_restarts(orch, up):
    up("decode.workers=2")
    said, new = up("decode.workers=2")
    assert ("nothing has changed" in said, new) == (True, [])
    assert "already up" in orch("run", TP8, "--sim", code=2).err

    assert up("prefill.workers=2")[1] == ["prefill-1"]
    os.kill(up.pids["prefill-0"], signal.SIGKILL)
    eventually(lambda: not is_running(up.pids["prefill-0"]))
    said, new = up("prefill.workers=2")
    assert new == ["prefill-0"]
    assert "prefill-0 was killed by signal 9" in said

    assert up(options=["--cold"])[1] == ["prefill-0", "decode-0", "router"]
    orch("down")
    assert orch.processes() == []


def test_a_change_that_fails_spares_the_loaded_workers_and_can_be_undone(orch, up):
    up()
    crash = ("--set", "decode.env.ORCH_SIM_FAULT=crash-on-load")
    said = orch("up", TP8, "--sim", *crash, code=1).err
    assert "Likely cause: the weights leave no GPU memory" in said
    assert "every process that was serving is still up" in said
    assert "not ready" in orch("sweep", code=1).err
    assert up()[1] == ["decode-0", "router"]


def test_a_worker_that_was_ejected_is_restarted_by_a_retry_and_the_retries_run_out(orch, up):
    quick = "router.flags={health-check-interval-secs: 1, health-failure-threshold: 1}"
    up(quick, "decode.env.ORCH_SIM_FAULT=unhealthy-under-load")
    long = ("--conc", "16", "--isl", "8", "--osl", "2000", "--no-canary", "--retries", "1")
    said = orch("sweep", *long, code=3).err
    assert said.count("error: a worker was dropped from routing") == 2
    assert said.count("decode-0 fails its health check (HTTP 503)") == 1


def test_a_sweep_that_loses_its_workers_to_down_says_so(orch, up):
    up(f"decode.env.ORCH_SIM_PAUSES={orch.folder}")
    (orch.folder / "sweep").touch()
    sweep = orch.start("sweep", "--conc", "16", "--isl", "8", "--osl", "8", "--retries", "1")
    orch.wait_for_log("decode-0", "Paused")
    orch("down")
    said = orch.finish(sweep, code=3).err
    assert "was taken down by `orch down`" in said
    assert orch.processes() == []


def test_keep_leaves_the_rest_up_and_the_casualties_are_told_from_the_culprit(orch):
    orch.write_cluster(env={"ORCH_SIM_PAUSES": str(orch.folder)})
    (orch.folder / "warm-up").touch()
    up = orch.start("up", TP8, "--sim", "--keep", "--set", "decode.parallel=TP16")
    orch.wait_for_log("decode-0.1", "Paused")
    os.kill(orch.status()["decode-0.1"]["pid"], signal.SIGKILL)
    said = orch.finish(up, code=1).err
    assert f"error: decode-0.1 on {orch.hosts[2]} was killed" in said
    assert orch.status()["prefill-0"]["state"] == "starting"


def test_a_slow_load_outlasts_the_timeout_and_one_that_only_spins_does_not(orch):
    orch.write_cluster()
    limits = ("--set", "startup_timeout=4", "--set", "env.ORCH_SIM_LOAD_SECONDS=6")
    orch("up", HEADLINE, "--sim", *limits)
    spin = ("--set", "decode.env={ORCH_SIM_FAULT: spin-on-load, ORCH_SIM_LOAD_SECONDS: 0}")
    said = orch("up", HEADLINE, "--sim", *limits, *spin, code=1).err
    assert "hung while loading: it has been starting for over 4 s, and has made no progress" in said


def test_what_a_worker_reports_is_compared_with_the_plan(orch, up):
    said, _ = up("decode.env.ORCH_SIM_FAULT=small-cache")
    assert "runs at most 1 requests at a time, and the plan has 128" in said
    orch("sweep", "--conc", "1", *SHORT, "--out", "run")
    assert "runs at most 1" in (orch.folder / "run" / "run.json").read_text()
    said = orch("up", TP8, "--sim", "--set", "decode.env.ORCH_SIM_FAULT=other-layout", code=1).err
    assert "reports --tp-size 4, and the plan has 8" in said


def test_a_host_that_is_gone_for_good_can_be_replaced_without_a_new_prefill(ssh_orch, sshd):
    prefill = ssh_orch("up", TP8, "--sim", "--json").json["processes"][0]["pid"]
    sshd.stop()
    del sshd.hosts[1]
    sshd.start()
    elsewhere = ("up", TP8, "--sim", "--hosts", ",".join(sshd.hosts))
    assert "--forget" in ssh_orch(*elsewhere, code=1).err
    processes = ssh_orch(*elsewhere, "--forget", "--json").json["processes"]
    assert (processes[0]["pid"], processes[1]["host"]) == (prefill, sshd.hosts[1])


def test_a_search_does_not_repeat_the_concurrency_that_crashed(orch, up):
    up("decode.env.ORCH_SIM_FAULT=crash-under-load")
    search = ("--conc", "6,8", "--find", "ttft:60000", "--retries", "2", "--no-canary", "--json")
    result = orch("sweep", *search, "--isl", "8", "--osl", "500", "--num-prompts", "8", code=None)
    assert (result.json["found"], result.err.count("Retry")) == (7, 1)


def test_processes_whose_folders_were_cleaned_away_are_still_seen_and_stopped(orch, up):
    up()
    for folder in orch.folder.glob("nodes/*"):
        shutil.rmtree(folder)
    assert {name: (p["pid"], p["state"]) for name, p in orch.status().items()} == {
        name: (pid, "ready") for name, pid in up.pids.items()
    }
    orch("down")
    assert orch.processes() == []
