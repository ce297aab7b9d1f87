"""No command stops, replaces or adopts a deployment that it was not asked to change."""

import json
import os
import signal

import pytest

from tests.support.cli import SHORT, sets
from tests.support.system import eventually

LONE = "engine: sglang\nmodel: org/model\nserver: {parallel: TP8}\nsweep: {concurrency: [1]}\n"
SUITE = LONE + "variants: [{name: aiter}, {name: triton, flags.attention-backend: triton}]\n"
QUICK = ("--sim", "--no-preflight")


@pytest.fixture
def local(orch):
    orch.write_cluster()
    orch.write("lone.yaml", LONE)
    return orch


def pid(orch, *arguments):
    return orch.status(*arguments)["server-0"]["pid"]


def test_a_resumed_search_or_run_leaves_the_users_deployment_alone(local):
    local("tune", "lone.yaml", *QUICK, *SHORT, "--conc", "1", "--out", "t")
    local("up", "t/best.yaml", *QUICK)
    before = pid(local)
    for command in (
        ("tune", "--resume", "--out", "t"),
        ("run", "lone.yaml", *QUICK, "--resume", "--out", "new"),
        ("run", "lone.yaml", *QUICK, *sets("matrix={sweep.isl: [8, 16]}"), "--resume"),
    ):
        assert "this run did not start it" in local(*command, code=2).err
    assert pid(local) == before


def test_only_the_run_that_left_workers_loaded_carries_on_with_them(local):
    run = ("run", "lone.yaml", *QUICK, *SHORT, *sets("env.ORCH_SIM_FAULT=garbage"), "--keep")
    local(*run, "--out", "first", code=3)
    before = pid(local)
    refusal = local(*run, "--resume", "--out", "second", code=2).err
    assert f"--resume --out {local.folder / 'first'}" in refusal
    assert "nothing has changed" in local(*run, "--resume", "--out", "first", code=3).err
    assert pid(local) == before


def test_a_run_that_failed_to_start_is_resumed_without_naming_its_folder(local):
    fault = sets("env.ORCH_SIM_FAULT=crash-on-load")
    local("run", "lone.yaml", *QUICK, *SHORT, *fault, "--keep", code=1)
    assert local("run", "lone.yaml", *QUICK, *SHORT, "--resume", "--json").json["points"]
    assert local.processes() == []


def test_a_rehearsal_or_another_cluster_never_replaces_a_real_deployment(local):
    local("up", "lone.yaml", *QUICK)
    before = pid(local)
    for copy in (local.home / "deployments").iterdir():
        copy.write_text(json.dumps(json.loads(copy.read_text()) | {"simulated": False}))
    assert "with simulated workers" in local("up", "lone.yaml", *QUICK, code=2).err
    assert "with simulated workers" in local("up", "lone.yaml", *QUICK, "--dry-run", code=2).err
    elsewhere = ("--hosts", local.hosts[3], "--no-preflight")
    assert "none of the hosts" in local("up", "lone.yaml", *elsewhere, code=2).err
    assert pid(local) == before


def test_a_file_that_only_has_the_same_file_name_replaces_nothing(local):
    local.write("other/lone.yaml", LONE + "flags: {attention-backend: triton}\n")
    local("up", "lone.yaml", *QUICK)
    before = pid(local)
    assert "was started from" in local("up", "other/lone.yaml", *QUICK, code=2).err
    assert pid(local) == before
    local("up", "other/lone.yaml", *QUICK, *sets("name=lone"))
    assert pid(local) != before


def test_an_entry_is_deployed_under_the_name_of_its_suite(local):
    for name in ("one", "two"):
        local.write(f"{name}.yaml", SUITE)
    local("up", "one.yaml", "--entry", "aiter", *QUICK)
    before = pid(local, "--name", "one")
    local("up", "two.yaml", "--entry", "aiter", *QUICK)
    changed = local("up", "two.yaml", "--entry", "triton", *QUICK)
    assert "restart server-0" in changed.err
    assert "two with triton" in changed.out
    assert [x["name"] for x in local("status", "--json").json["deployments"]] == ["one", "two"]
    assert pid(local, "--name", "one") == before


def test_a_record_that_cannot_be_read_hides_no_other_and_misleads_no_down(local):
    for name in ("broken", "sound"):
        local("up", "lone.yaml", *QUICK, *sets(f"name={name}"))
    copies = list((local.home / "deployments").glob("broken.*"))
    for copy in copies:
        copy.write_text(json.dumps(json.loads(copy.read_text()) | {"plan": "unreadable"}))
    status = local("status", "--json")
    assert status.json["name"] == "sound"
    assert "broken.json" in status.err
    for copy in copies:
        copy.write_text("{")
    assert "--name sound" in local("down", code=2).err
    assert local.status()["server-0"]["state"] == "ready"


def test_up_and_status_call_neither_nonsense_nor_a_benchmark_ready(local):
    up = ("up", "lone.yaml", *QUICK, *sets("env.ORCH_SIM_FAULT=garbage"))
    failed = local(*up, code=1)
    assert "the canary failed" in failed.err
    assert "ready" not in failed.out + local("status").out
    assert "is ready" in local(*up, "--no-canary").out
    for said in (local(*up, *sets("flags.load-format=dummy")).out, local("status").out):
        assert "for benchmarks only" in said
        assert "ready" not in said


def test_a_rehearsal_with_no_cluster_keeps_its_healthy_worker_when_it_shrinks(orch):
    orch.write("lone.yaml", LONE)
    orch("up", "lone.yaml", *QUICK, *sets("server.workers=3"))
    try:
        before = orch.status()
        os.kill(before["server-0"]["pid"], signal.SIGKILL)
        eventually(lambda: orch.status()["server-0"]["state"] == "exited")
        after = orch("up", "lone.yaml", *QUICK, *sets("server.workers=2"), "--json").json
    finally:
        orch("down")
    kept = {before[name]["pid"] for name in ("server-1", "server-2", "router")}
    assert {process["pid"] for process in after["processes"]} == kept
