"""Changes to a deployment that is serving requests, and hosts that others are using."""

import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests

from tests.support.cli import SHORT, Orch, sets
from tests.support.system import eventually

TP8 = "dsr1-fp4-disagg-tp8"
VLLM = "{engine: vllm, model: org/model, prefill: {parallel: TP8}, decode: {parallel: TP8}}"


@pytest.fixture
def local(orch):
    orch.write_cluster(env={"ORCH_SIM_PAUSES": str(orch.folder / "pauses")})
    return orch


@contextmanager
def traffic(status):
    """Gives a count of the outcomes of requests, which are sent until the block ends."""
    outcomes, over = Counter(), threading.Event()
    body = {"model": status["model"], "prompt": "hi", "max_tokens": 200, "ignore_eos": True}

    def send():
        while not over.is_set():
            try:
                answer = requests.post(f"{status['url']}/v1/completions", json=body, timeout=300)
                outcomes[answer.status_code] += 1
            except requests.RequestException as error:
                outcomes[type(error).__name__] += 1
                over.wait(0.05)

    senders = [threading.Thread(target=send) for _ in range(3)]
    for sender in senders:
        sender.start()
    try:
        yield outcomes
    finally:
        over.set()
        for sender in senders:
            sender.join()


def pids(status):
    return {process["name"]: process["pid"] for process in status["processes"]}


def test_no_request_fails_while_workers_come_and_go(local):
    first = local("up", TP8, "--sim", "--json").json
    more = sets("prefill.workers=2", "decode.workers=2")
    with traffic(first) as outcomes:
        grown = local("up", TP8, "--sim", *more, "--json").json
        routed = requests.get(f"{first['url']}/workers", timeout=60).json()["stats"]
        shrunk = local("up", TP8, "--sim", "--json")
    assert (routed["prefill_count"], routed["decode_count"]) == (2, 2)
    assert pids(first).items() < pids(grown).items()
    assert pids(shrunk.json) == pids(first)
    assert list(outcomes) == [200]
    assert (
        "undoes values that an earlier --set or option set: prefill.workers=2, decode" in shrunk.err
    )


def test_a_worker_with_no_metrics_finishes_its_streams_before_it_leaves(local):
    up = ("up", TP8, "--sim", "--no-preflight", "--json")
    up += tuple(sets("observe=false", "router.flags.decode-policy=round_robin"))
    first = local(*up, *sets("decode.workers=2")).json
    body = {"model": first["model"], "prompt": "hi", "max_tokens": 500, "ignore_eos": True}
    # The eighth request at a worker, and any later one, is held until this file goes.
    held = local.write("pauses/sweep", "")
    with ThreadPoolExecutor(20) as pool:
        url = f"{first['url']}/v1/completions"
        answers = [pool.submit(requests.post, url, json=body, timeout=300) for _ in range(20)]
        local.wait_for_log("decode-1", "Paused")
        shrinking = local.start(*up)
        local.wait_for_log("decode-1", "SIGTERM")
        held.unlink()
    assert {answer.result().status_code for answer in answers} == {200}
    assert "decode-1" not in pids(local.finish(shrinking).json)


def test_a_new_worker_that_fails_never_gets_a_request(local):
    first = local("up", TP8, "--sim", "--json").json
    loading = local.write("pauses/load", "")
    with traffic(first) as outcomes:
        adding = local.start("up", TP8, "--sim", *sets("decode.workers=2"))
        local.wait_for_log("decode-1", "Paused")
        os.kill(local.status()["decode-1"]["pid"], signal.SIGKILL)
        assert "every process that was serving is still up" in local.finish(adding, code=1).err
        loading.unlink()
        assert pids(local("up", TP8, "--sim", "--json").json) == pids(first)
    assert list(outcomes) == [200]


def test_a_router_that_cannot_add_a_worker_serves_until_that_is_loaded(local):
    up = ("up", local.write("v.yaml", VLLM), "--sim", "--json")
    first = local(*up).json
    loading = local.write("pauses/load", "")
    adding = local.start(*up, *sets("decode.workers=2"))
    local.wait_for_log("decode-1", "Paused")
    with traffic(first) as outcomes:
        eventually(outcomes.total)
    assert list(outcomes) == [200]
    loading.unlink()
    after = pids(local.finish(adding).json)
    assert [name for name, pid in after.items() if pid != pids(first).get(name)] == [
        "decode-1",
        "router",
    ]
    assert requests.get(f"{first['url']}/workers", timeout=60).json()["total"] == 3


def test_what_is_up_can_be_asked_about_and_a_dry_run_leaves_it(local):
    assert "start prefill-0" in local("up", TP8, "--sim", "--dry-run").out
    assert local.processes() == []
    first = local("up", TP8, "--sim", *sets("decode.mtp=1"), "--json").json
    dry = local("up", TP8, "--sim", "--dry-run", "--json")
    assert [(x["action"], x["process"]) for x in dry.json["changes"]] == [
        ("keep", "prefill-0"),
        ("restart", "decode-0"),
        ("restart", "router"),
    ]
    assert "decode.mtp=1" in dry.err
    assert "the endpoint will not serve" in dry.err
    assert pids(local("status", "--json").json) == pids(first)
    differences = local("diff", "running", TP8, "--json").json["differences"]
    assert {"role": "decode", "name": "mtp", "a": "1", "b": "0"} in differences
    assert (
        "--speculative-num-steps = 1"
        in local("explain", f"running:{TP8}", "speculative-num-steps").out
    )

    os.kill(pids(first)["decode-0"], signal.SIGSTOP)
    hung = local.status()["decode-0"]
    assert (hung["state"], hung["address"], hung["port"]) == ("unhealthy", local.hosts[1], 8000)


def test_two_people_with_one_host_file_take_different_hosts(local, tmp_path_factory):
    other = Orch(tmp_path_factory.mktemp("other"))
    other.write_cluster(hosts=local.hosts)
    other.env["LOGNAME"] = "colleague"
    try:
        other("up", TP8, "--sim", *sets("name=theirs"))
        mine = local("up", TP8, "--sim", "--json")
        assert {process["host"] for process in mine.json["processes"]} == set(local.hosts[2:])
        assert f"{local.hosts[1]} (held by the deployment theirs of colleague@" in mine.err
        full = local("run", TP8, "--sim", *SHORT, *sets("name=third"), code=1).err
        assert "too few hosts are free" in full
        assert f"{local.hosts[0]} is held by the deployment theirs" in full
        other("down")
        again = local("up", TP8, "--sim").err
        assert "nothing has changed" in again
        assert "--name" not in again

        assert "with --name second." in local("up", TP8, "--sim", *sets("name=second")).err
        both = local("status", "--json").json["deployments"]
        assert sorted(each["name"] for each in both) == [TP8, "second"]
        assert local("status").out.count(":30000 ") == 2

        for copy in (local.home / "deployments").glob(f"{TP8}.*"):
            copy.write_text(json.dumps(json.loads(copy.read_text()) | {"plan": "unreadable"}))
        assert "with --name second." in local("up", TP8, "--sim", *sets("name=second")).err
    finally:
        other.clean_up()
