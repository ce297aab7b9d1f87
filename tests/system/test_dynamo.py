"""Dynamo's real front end and mockers, with real etcd and NATS."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.cli import SHORT, sets
from tests.support.network import Network
from tests.support.system import dynamo_cluster, eventually, own_network, require

MOCKER = "smollm2-mocker"
APART = ("packing=false", "prefill.workers=1")
ENDLESS = ("--conc", "4", "--num-prompts", "5000", "--warmups", "0", "--isl", "32", "--osl", "64")


def requests_at(orch, url):
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    text = subprocess.check_output(
        [*orch.prefix, sys.executable, "-c", fetch, f"{url}/metrics"], text=True
    )
    return sum(map(float, re.findall(r"^dynamo_frontend_requests_total\S* (\S+)", text, re.M)))


def test_over_ssh_two_front_ends_share_the_load_and_nothing_is_left(orch, network):
    orch.write_cluster(**network.cluster, **dynamo_cluster())
    up = orch("up", MOCKER, *sets(*APART, "router.replicas=2"))
    assert "warning" not in up.err
    assert {name: found["state"] for name, found in orch.status().items()} == dict.fromkeys(
        ("prefill-0", "decode-0", "router-0", "router-1"), "ready"
    )
    urls = [f"http://{host.address}:30000" for host in network.hosts]
    before = [requests_at(orch, url) for url in urls]

    (point,) = orch(
        "sweep", "--conc", "4", "--processes", "2", "--warmups", "0", *SHORT, "--json"
    ).json["points"]
    assert (point["completed"], point["simulated"], point["verdict"]) == (40, True, "unverified")
    served = [requests_at(orch, url) - was for url, was in zip(urls, before, strict=True)]
    assert served == [21, 20]  # The first also gets the request that is timed alone.

    assert "warning" not in orch("down").err
    network.assert_clean()
    assert list(orch.folder.glob("nodes/orch-*.*")) == []


@pytest.mark.parametrize(
    "victims",
    [("router", "etcd"), pytest.param(("etcd", "decode-0", "router"), marks=pytest.mark.real)],
)
def test_with_etcd_each_death_is_named_and_up_restarts_only_what_it_must(orch, network, victims):
    require("etcd")
    orch.write_cluster(**network.cluster, **dynamo_cluster())
    topology = (MOCKER, *sets(*APART, "frontend.discovery=etcd"), "--no-preflight")
    was = {}
    for earlier, victim in itertools.pairwise([None, *victims]):
        orch("up", *topology)
        now = orch.status()
        restarted = {name for name in was if was[name]["pid"] != now[name]["pid"]}
        assert restarted == (set(now) if earlier == "etcd" else {earlier} - {None})
        sweep, was = orch.start("sweep", *ENDLESS, "--out", victim), now
        eventually(
            lambda: any(worker["running"] for worker in orch("top", "--json").json["workers"])
        )
        os.kill(was[victim]["pid"], signal.SIGKILL)
        said = orch.finish(sweep, code=3).err
        assert f"{victim} on {was[victim]['host']} was killed by signal 9" in said
    orch("down")
    network.assert_clean()


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param((), marks=pytest.mark.real),
        ("frontend={discovery: etcd, request_plane: nats}",),
    ],
)
def test_a_slurm_job_serves_and_leaves_nothing(orch, in_slurm, changes):
    require("etcd"), require("nats-server")
    orch.write("cluster.yaml", json.dumps({"slurm": {}, **dynamo_cluster()}))
    options = (*sets(*APART, *changes), "--conc", "4", *SHORT)
    (point,) = orch("submit", MOCKER, *options, "--wait", "--json").json["points"]
    assert (point["completed"], point["simulated"]) == (40, True)
    in_slurm.assert_nothing_left(orch)


RECIPES = {
    "sglang": "prefill: {parallel: TP8}\ndecode: {parallel: DEP16}\nservices: {mooncake: {}}",
    "vllm": "prefill: {parallel: {tp: 8, pp: 2}}\ndecode: {parallel: DEP16}",
    "trtllm": "server: {parallel: TP2}\nsetup: exit 1\nwrapper: [no-such-program]",
}


@pytest.mark.parametrize(
    "engine",
    ["vllm", *(pytest.param(name, marks=pytest.mark.real) for name in ("sglang", "trtllm"))],
)
def test_a_rehearsal_needs_only_dynamo_whatever_release_the_topology_names(orch, engine):
    orch.prefix = own_network()
    absent = {"etcd": "/no/etcd", "nats-server": "/no/nats"} if engine == "vllm" else {}
    orch.write_cluster(python=dynamo_cluster()["python"], programs=absent)
    frontend = "frontend: {type: dynamo, version: 1.0.2, install: true}"
    head = f"engine: {engine}\nmodel: a/b\nimage: /no/c.sqsh\n{frontend}\n"
    old_flag = "\nrouter: {flags: {router-reset-states: true}}"
    orch.write("t.yaml", head + RECIPES[engine] + old_flag)
    result = orch(
        "run", "t.yaml", "--sim", "--prompts", "inferencex", "--conc", "4", *SHORT, "--json"
    )
    (point,) = result.json["points"]
    assert (point["completed"], point["simulated"]) == (40, True)
    assert ("The simulation continues without it" in result.err) == bool(absent)
    assert orch.processes() == []


def test_without_dynamo_a_rehearsal_says_what_to_install(orch):
    orch.write_cluster(python=sys.executable)
    said = orch("up", MOCKER, "--sim", code=1).err
    assert "Dynamo is not installed" in said
    assert "pip install ai-dynamo" in " ".join(said.split())
    assert orch.processes() == []


ASKING = """
import os, sys, requests
body = {"model": sys.argv[2], "prompt": "hi", "max_tokens": 50, "ignore_eos": True}
while not os.path.exists("enough"):
    print(requests.post(f"{sys.argv[1]}/v1/completions", json=body).status_code, flush=True)
"""


@pytest.mark.parametrize("discovery", ["etcd", pytest.param("file", marks=pytest.mark.real)])
def test_no_request_fails_while_a_worker_comes_and_goes(orch, discovery):
    require("etcd")
    with Network(orch.folder, 0) as network:
        orch.prefix = network.switch.enter
        orch.write_cluster(**dynamo_cluster())
        up = ("up", MOCKER, *sets(*APART, f"frontend.discovery={discovery}"), "--no-preflight")
        first = orch(*up, "--json").json
        argv = [*orch.prefix, sys.executable, "-c", ASKING, first["url"], first["model"]]
        asking = orch.adopt(
            subprocess.Popen(argv, cwd=orch.folder, stdout=subprocess.PIPE, text=True)
        )
        assert asking.stdout.readline() == "200\n"
        assert "start decode-1" in orch(*up, *sets("decode.workers=2")).err
        last = orch(*up, "--json").json
        orch.write("enough", "")
        assert set(asking.communicate()[0].split()) == {"200"}
        assert [x["pid"] for x in last["processes"]] == [x["pid"] for x in first["processes"]]
        orch("down")
