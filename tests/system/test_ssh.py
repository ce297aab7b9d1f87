"""The main job, across real sshd hosts with the real router."""

import json
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.cli import SHORT
from tests.support.plans import HEADLINE
from tests.support.system import ROOT, listening_on

AWKWARD = [
    "two  words",
    'it\'s "quoted"',
    "$HOME `id` $(id); *",
    '{"a": [1, "b c"]}',
    "é\n\\n✓",
    "",
]


def assert_nothing_left(orch, sshd):
    assert orch.processes() == []
    assert listening_on(sshd.hosts) == sshd.listeners
    assert list(orch.home.glob("deployments/*")) == []
    assert list(orch.folder.glob("nodes/*/*/")) == []


def test_up_status_sweep_and_down(ssh_orch, sshd):
    orch = ssh_orch
    up = orch("up", ROOT / "topologies" / "dsr1-fp4-disagg.yaml", "--sim")
    assert "generated text is meaningless" in up.err
    assert "--set mode=accuracy" in up.err

    status = orch("status", "--json").json
    assert status["url"] == f"http://{sshd.hosts[0]}:30000"
    assert [(p["role"], p["host"], p["state"]) for p in status["processes"]] == [
        ("prefill", sshd.hosts[0], "ready"),
        ("decode", sshd.hosts[1], "ready"),
        ("router", sshd.hosts[0], "ready"),
    ]
    planned = orch("plan", HEADLINE, "--json").json["processes"]
    for running, wanted in zip(status["processes"][:2], planned, strict=False):
        server = psutil.Process(running["pid"])
        assert server.cmdline()[-len(wanted["argv"]) :] == wanted["argv"]
        assert wanted["env"].items() <= server.environ().items()

    refused = orch("sweep", "--conc", "128,513", code=2)
    assert "limits for concurrency 513" in refused.err
    assert not (orch.folder / "results").exists()

    arguments = ("--conc", "128,256,512", *SHORT, "--num-prompts", "600", "--warmups", "8")
    points = orch("sweep", *arguments, "--json", "--out", "run").json["points"]
    assert [(p["max_concurrency"], p["completed"], p["failed"]) for p in points] == [
        (128, 600, 0),
        (256, 600, 0),
        (512, 600, 0),
    ]
    assert all(point["simulated"] and point["verdict"] == "unverified" for point in points)
    stored = [json.loads(path.read_text()) for path in sorted(orch.folder.glob("run/points/*"))]
    assert stored == [{"format": 1, **point} for point in points]

    assert "No model is loaded" in orch("logs", "decode-0").out
    orch("down")
    assert_nothing_left(orch, sshd)
    assert orch("down").out == "Nothing is up.\n"


def test_a_changed_host_key_is_refused(ssh_orch, sshd):
    sshd.trust(sshd.new_key("former"))
    result = ssh_orch("up", HEADLINE, "--sim", code=1)
    for host in sshd.hosts[:2]:
        assert f"{host}: its host key has changed" in result.err
    assert "ssh-keygen -R" in result.err
    assert "Accepted publickey" not in (sshd.folder / "log").read_text()
    assert_nothing_left(ssh_orch, sshd)


def test_an_unknown_host_key_is_refused_with_a_command_that_accepts_it(ssh_orch, sshd):
    sshd.known_hosts.write_text("")
    remedies = [
        line.partition("accept it: ssh")[2]
        for line in ssh_orch("up", HEADLINE, "--sim", code=1).err.splitlines()
        if "accept it: ssh" in line
    ]
    assert len(remedies) == 2
    for remedy in remedies:
        subprocess.run(f"ssh -o StrictHostKeyChecking=accept-new{remedy}", shell=True, check=True)
    ssh_orch("up", HEADLINE, "--sim")


def test_a_key_that_may_not_log_in_is_named_as_such(orch, sshd):
    cluster = sshd.cluster
    cluster["ssh"]["identity_file"] = str(sshd.new_key("stranger"))
    orch.write_cluster(**cluster)
    assert "cannot log in as" in orch("up", HEADLINE, "--sim", code=1).err


def test_values_reach_the_process_byte_for_byte_and_ambient_ones_do_not(ssh_orch, sshd):
    (sshd.folder / ".bashrc").write_text("printf 'Welcome'; export SGLANG_MORI_FP8_COMB=true")
    group = {
        "env": {f"AWKWARD_{n}": text for n, text in enumerate(AWKWARD)},
        "flags": {"lora-paths": AWKWARD},
    }
    ssh_orch("up", HEADLINE, "--sim", "--set", f"decode={json.dumps(group)}")
    proc = Path("/proc", str(ssh_orch.status()["decode-0"]["pid"]))
    environ = (proc / "environ").read_bytes().split(b"\0")
    assert all(f"{name}={text}".encode() in environ for name, text in group["env"].items())
    assert not any(entry.startswith(b"SGLANG_MORI_FP8_COMB") for entry in environ)
    assert "\0".join(["--lora-paths", *AWKWARD, ""]).encode() in (proc / "cmdline").read_bytes()


def test_a_worker_that_dies_while_loading_fails_up_and_the_others_are_taken_down(ssh_orch, sshd):
    faults = ("decode.env.ORCH_SIM_FAULT=crash-on-load", "prefill.env.ORCH_SIM_FAULT=hang-on-load")
    result = ssh_orch("up", HEADLINE, "--sim", "--set", faults[0], "--set", faults[1], code=1)
    assert f"decode-0 on {sshd.hosts[1]} exited with status 1" in result.err
    assert "] RuntimeError: Not enough memory" in result.err
    assert "Not enough memory" in (ssh_orch.home / "logs" / HEADLINE / "decode-0.log").read_text()
    assert_nothing_left(ssh_orch, sshd)


def test_workers_that_span_nodes(ssh_orch, sshd):
    layout = ("--set", "decode.parallel=DEP16", "--set", "decode.combine_dtype=bf16")
    ssh_orch("up", HEADLINE, "--sim", *layout, "--set", "prefill.workers=2")
    assert {name: (p["host"], p["state"]) for name, p in ssh_orch.status().items()} == {
        "prefill-0": (sshd.hosts[0], "ready"),
        "prefill-1": (sshd.hosts[1], "ready"),
        "decode-0": (sshd.hosts[2], "ready"),
        "decode-0.1": (sshd.hosts[3], "ready"),
        "router": (sshd.hosts[0], "ready"),
    }


def test_an_unreachable_host_is_not_taken_for_exited_and_keeps_its_record(ssh_orch, sshd):
    ssh_orch("up", HEADLINE, "--sim")
    sshd.stop()
    assert {process["state"] for process in ssh_orch.status().values()} == {"unreachable"}
    assert "may still be running, so orch has kept its record" in ssh_orch("down", code=1).err
    sshd.start()
    ssh_orch("down")
    assert_nothing_left(ssh_orch, sshd)


@pytest.mark.parametrize(("host", "port", "name"), [(1, 8000, "decode-0"), (0, 29000, "router")])
def test_a_port_in_use_starts_nothing(ssh_orch, sshd, host, port, name):
    with socket.create_server((sshd.hosts[host], port)):
        result = ssh_orch("up", HEADLINE, "--sim", code=1)
    assert f"{sshd.hosts[host]}: port {port}, which {name} needs, is in use" in result.err
    assert_nothing_left(ssh_orch, sshd)


def test_a_node_without_python_is_named_with_the_remedy(orch, sshd):
    orch.write_cluster(**sshd.cluster, agent_python="no-such-python")
    result = orch("up", HEADLINE, "--sim", code=1)
    assert "not found" in result.err
    assert "agent_python" in result.err


def test_the_load_can_be_made_on_a_node(ssh_orch, sshd):
    ssh_orch("up", HEADLINE, "--sim")
    (sshd.folder / ".bashrc").write_text(
        f"echo Welcome; echo $SSH_CONNECTION >>{sshd.folder}/logins"
    )
    options = ("--conc", "8", *SHORT, "--client-host", sshd.hosts[3], "--processes", "2")
    (point,) = ssh_orch("sweep", *options, "--json").json["points"]
    assert (point["completed"], point["client"]["processes"]) == (80, 2)
    assert (sshd.folder / "logins").read_text().split().count(sshd.hosts[3]) == 2


@pytest.mark.parametrize("script", ["read answer", "head -n 3 >/dev/null", "read -t 1 answer"])
def test_a_login_script_that_reads_its_input_takes_none_of_ours(ssh_orch, sshd, script):
    (sshd.folder / ".bashrc").write_text(f"{script}; touch {sshd.folder}/ran")
    checks = ssh_orch("doctor", HEADLINE, "--sim", "--json").json["checks"]
    assert {check["host"] for check in checks} == set(sshd.hosts[:2])
    assert (sshd.folder / "ran").exists()
