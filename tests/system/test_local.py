"""Deployments on this machine."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.cli import SHORT
from tests.support.plans import HEADLINE
from tests.support.system import eventually, listening_on

TP8 = "dsr1-fp4-disagg-tp8"


@pytest.fixture
def local(orch):
    orch.write_cluster()
    return orch


def test_run_with_no_cluster_rehearses_on_loopback_and_downloads_nothing(orch):
    tag = f"env.TEST_FOLDER={orch.folder}"
    result = orch("run", f"{HEADLINE}-mtp", "--sim", "--conc", "8", *SHORT, "--set", tag)
    assert "simulated" in result.out
    assert "80/80" in result.out
    (folder,) = orch.folder.glob("results/*")
    assert {path.name for path in folder.glob("logs/*")} == {
        "prefill-0.log",
        "decode-0.log",
        "router.log",
    }
    assert "Loading tokenizer" not in (folder / "logs" / "router.log").read_text()
    assert orch.processes() == []


@pytest.mark.parametrize("flags", [[], ["--mini-lb"]])
def test_a_rehearsals_router_imports_fastapi_only_for_the_balancer_that_needs_it(flags):
    router = ("-m", "orchestrator.node.simulator", "router", "sglang_router.launch_router")
    command = [sys.executable, "-X", "importtime", *router, *flags, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--pd-disaggregation" in done.stdout
    assert ("fastapi" in done.stderr) == bool(flags)


def test_any_concurrency_is_allowed_where_no_launch_line_depends_on_it(local):
    local("up", TP8, "--sim")
    (point,) = local("sweep", "--conc", "200", *SHORT, "--num-prompts", "200", "--json").json[
        "points"
    ]
    assert (point["completed"], point["peak_concurrency"]) == (200, 200)


def test_a_simulator_that_is_swept_by_url_is_still_labelled(local):
    url = local("up", TP8, "--sim", "--json").json["url"]
    server = ("--url", f"{url}/v1", "--model", "any", "--tokenizer", "simulated", "--no-canary")
    (point,) = local("sweep", *server, "--conc", "2", *SHORT, "--json").json["points"]
    assert (point["completed"], point["simulated"]) == (20, True)


@pytest.mark.parametrize(("workers", "names"), [(1, []), (2, ["server-1", "router"])])
def test_aggregated_servers_have_a_router_only_if_there_are_several(local, workers, names):
    groups = ("prefill=null", "decode=null", f"server={{parallel: TP8, workers: {workers}}}")
    local("up", TP8, "--sim", *(word for group in groups for word in ("--set", group)))
    assert list(local.status()) == ["server-0", *names]


def test_down_leaves_a_second_deployment_alone(local):
    for name, hosts in (("a/b <c>", local.hosts[:2]), ("other", local.hosts[2:])):
        local("up", TP8, "--sim", "--set", f"name={name}", "--hosts", ",".join(hosts))
    assert "--name" in local("down", code=2).err
    local("down", "--name", "a/b <c>")
    assert listening_on(local.hosts[:2]) == []
    assert local("status", "--json").json["ready"]


def test_healthy_workers_that_cannot_transfer_are_not_ready(local):
    result = local(
        "up", HEADLINE, "--sim", "--set", "decode.env.ORCH_SIM_FAULT=transfer-fails", code=1
    )
    assert "every worker is healthy, but a request" in result.err
    assert "transport retry counter exceeded" in result.err
    assert local.processes() == []


def test_a_worker_that_dies_in_a_sweep_makes_its_point_invalid_and_spares_the_earlier(local):
    fault = "decode.env.ORCH_SIM_FAULT=crash-under-load"
    result = local(
        "run", TP8, "--sim", "--set", fault, "--conc", "2,32,64", *SHORT, "--json", code=3
    )
    first, second = result.json["points"]
    assert (first["completed"], second["verdict"]) == (20, "invalid")
    assert f"decode-0 on {local.hosts[1]} was killed by signal 9 (SIGKILL)" in second["reasons"]
    assert "Likely cause: a GPU kernel accessed memory outside its buffers" in result.err
    assert local.processes() == []


def test_status_shows_a_killed_worker_and_its_children_are_gone(local):
    local("up", TP8, "--sim")
    before = len(local.processes())
    os.kill(local.status()["decode-0"]["pid"], signal.SIGKILL)
    eventually(lambda: len(local.processes()) == before - 3)  # with its child and its supervisor
    decode = local.status()["decode-0"]
    assert (decode["state"], decode["exit_status"]) == ("exited", -9)
    assert f"decode-0 on {local.hosts[1]} was killed" in local("sweep", code=1).err
    local("sweep", "--conc", "1", *SHORT, "--retries", "1")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_points_and_takes_the_servers_down(local, number):
    run = local.start("run", TP8, "--sim", "--conc", "128,1", "--isl", "8", "--osl", "200",
                      "--num-prompts", "128", "--warmups", "0", "--out", "run")  # fmt: skip
    eventually(lambda: list(local.folder.glob("run/points/*.json")))
    run.send_signal(number)
    local.finish(run, code=130)
    assert len(list(local.folder.glob("run/points/*.json"))) == 1
    assert local.processes() == []


def test_run_cleans_up_when_its_output_is_gone_and_through_a_second_interrupt(local):
    fault = "env.ORCH_SIM_FAULT=hang-on-load ignore-sigterm"
    run = local.start("run", TP8, "--sim", "--set", fault)
    local.wait_for_log("decode-0", "No model is loaded")
    run.stderr.close()
    eventually(lambda: run.send_signal(signal.SIGHUP) or not list(local.home.glob("deployments/*")))
    run.wait()
    assert local.processes() == []


def test_a_sweep_that_does_not_fit_the_context_is_refused(local):
    local("up", HEADLINE, "--sim")
    assert "context of 9217" in local("sweep", "--osl", "2048", code=2).err


def test_logs_can_be_followed(local):
    local("up", TP8, "--sim")
    assert 'Did you mean "decode-0"' in local("logs", "decod-0", code=2).err
    follower = local.start("logs", "router", "-f", "-n", "1")
    follower.stdout.readline()
    local("sweep", "--conc", "1", *SHORT)
    assert any("/v1/completions" in line for line in follower.stdout)


def test_packed_workers_serve_from_one_host(local):
    groups = ("packing=true", "prefill={workers: 2, parallel: DEP2}", "decode.parallel=DEP4")
    sets = [word for group in groups for word in ("--set", group)]
    result = local(
        "run", HEADLINE, "--sim", "--hosts", local.hosts[0], *sets, "--conc", "8", *SHORT
    )
    assert "80/80" in result.out


def test_a_closed_terminal_does_not_stop_down(local):
    local("up", HEADLINE, "--sim", "--set", "decode.env.ORCH_SIM_FAULT=ignore-sigterm")
    down = local.start("down")
    assert "taking" in down.stderr.readline()
    down.send_signal(signal.SIGHUP)
    assert "is down" in local.finish(down).out
    assert local.processes() == []
