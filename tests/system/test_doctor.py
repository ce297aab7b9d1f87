"""Each fault of a node is named with its remedy, and nothing is started."""

import json
import os

import pytest

from tests.support.cli import SHORT
from tests.support.models import LLAMA_70B, write_checkpoint
from tests.support.node import PYTHON, QOS, amd_smi, write_model, write_printer, write_program
from tests.support.plans import HEADLINE
from tests.support.system import own_network, require


@pytest.fixture
def node(orch):
    """Sets up a healthy node. Call it with the cluster's other keys."""
    write_printer(orch, "amd-smi", amd_smi())
    orch.model = write_model(orch.folder / "models")
    healthy = {"python": str(write_program(orch, "engine", PYTHON)), "container": "none"}
    healthy |= {"model_dir": str(orch.model.parent), "rdma_devices": []}

    def with_keys(**keys):
        orch.write_cluster(**healthy | keys)

    with_keys()
    return with_keys


def refusal(orch, *arguments):
    message = orch("up", HEADLINE, *arguments, code=1).err
    assert "Starting" not in message
    assert orch.processes() == []
    assert list(orch.home.glob("deployments/*")) == list(orch.folder.glob("nodes/*/*/")) == []
    return message


def test_what_is_detected_fills_the_cluster_and_is_recorded_with_the_run(orch, node):
    write_printer(orch, "nicctl", {"qos": QOS})
    node(env={"MORI_IO_SL": 5})
    checks = orch("doctor", HEADLINE, "--json").json["checks"]
    assert {check["status"] for check in checks} == {"ok"}
    assert {"gpus", "model", "engine", "peers", "ports", "limits", "disk"} < {
        c["check"] for c in checks
    }

    orch("run", HEADLINE, "--conc", "2", *SHORT, "--out", "run")
    env = json.loads((orch.folder / "run/run.json").read_text())["plan"]["processes"][0]["env"]
    assert [env[f"MORI_{name}"] for name in ("RDMA_TC", "IO_TC", "RDMA_SL", "IO_SL")] == [
        "104",
        "104",
        "3",
        "5",
    ]
    assert "gpu_arch: gfx950" in (orch.folder / "run/cluster.yaml").read_text()


@pytest.mark.parametrize(
    ("smi", "keys", "said"),
    [
        ({"count": 4}, {}, "it shows 4 GPUs, not 8"),
        ({"arch": "gfx942"}, {"gpu_arch": "gfx950"}, "gfx942, not gfx950"),
        ({"used": [2]}, {}, "195 GiB of GPU 2 is in use by sglang::schedul (pid 710898)"),
        ({}, {"rdma_devices": ["absent0"]}, "no RDMA device absent0"),
        ({}, {"interface": "absent0"}, "no interface absent0"),
        ({}, {"container": "podman", "mounts": ["/absent:/x"]}, "no /absent to mount"),
        ({}, {"model_dir": "/nowhere"}, "does not exist"),
        ({}, {"python": "/no/python"}, "cannot start: cannot run /no/python"),
        (
            {},
            {"container": "podman", "sudo": True},
            "cannot use podman: sudo: a password is required",
        ),
    ],
)
def test_faults_of_the_node(orch, node, smi, keys, said):
    write_printer(orch, "amd-smi", amd_smi(**smi))
    write_program(orch, "sudo", "#!/bin/sh\necho sudo: a password is required >&2; exit 1")
    node(**keys)
    assert said in refusal(orch)


def test_a_missing_shard_and_one_that_was_cut_short(orch, node):
    os.truncate(shard := orch.model / "model-2.safetensors", shard.stat().st_size - 1)
    assert "has only a part of model-2.safetensors" in refusal(orch)
    shard.unlink()
    assert "lacks model-2.safetensors" in refusal(orch)


def test_dummy_weights_need_only_the_models_config(orch, node):
    for path in orch.model.glob("model*"):
        path.unlink()
    checks = orch("doctor", HEADLINE, "--set", "flags.load-format=dummy", "--json").json["checks"]
    assert {check["status"] for check in checks if check["check"] == "model"} == {"ok"}
    assert "lacks any weights" in refusal(orch, "--set", "decode.flags.load-format=dummy")


def test_a_flag_that_the_installed_engine_refuses(orch, node):
    assert "unrecognized arguments" in refusal(
        orch, "--set", "decode.flags.enable-mfu-metrics=true"
    )


def test_a_low_file_limit(orch, node):
    orch.prefix = [require("prlimit"), "--nofile=1024:1024"]
    assert "allows 1024 open files, and the sweep needs 1792" in refusal(orch)


def test_a_full_disk_an_inactive_rdma_port_and_a_low_memlock_limit(orch, node):
    node(rdma_devices=["rdma0", "rdma1"])
    setup = f"""
        mkdir {orch.folder}/nodes; mount -t tmpfs -o size=1m none {orch.folder}/nodes
        mount -t tmpfs none /sys/class; mkdir /sys/class/infiniband; cd /sys/class/infiniband
        mkdir -p rdma0/ports/1 rdma1/ports/1
        echo 4: ACTIVE >rdma0/ports/1/state; echo 1: DOWN >rdma1/ports/1/state
        cd {orch.folder}; exec prlimit --memlock=65536:65536 "$@"
    """
    orch.prefix = [*own_network(), "unshare", "--mount", "sh", "-ec", setup, "sh"]
    message = refusal(orch)
    for said in ("only 0.0 GiB free", "rdma1 has no active port", "0 MiB of locked memory"):
        assert said in message


def test_nodes_that_cannot_reach_each_other(orch, node):
    cut = f'ip route add prohibit {orch.hosts[1]} table local; exec "$@"'
    orch.prefix = [*own_network(), "sh", "-ec", cut, "sh"]
    assert f"cannot reach {orch.hosts[1]}" in refusal(orch)


def test_images_that_differ_and_one_that_cannot_be_pulled(orch, node):
    node(container="podman")
    # Each host's agent is another parent, and so gets another digest.
    write_program(orch, "podman", '#!/bin/sh\n[ "$1" != image ] || printf sha256:%064d $PPID')
    assert "and other hosts have sha256:" in refusal(orch)
    write_program(
        orch, "podman", '#!/bin/sh\n[ "$1" = ps ] || { echo manifest unknown >&2; false; }'
    )
    assert "manifest unknown" in refusal(orch)


def test_another_vendors_broken_tool_hides_nothing(orch, node):
    write_program(orch, "amd-smi", "#!/bin/sh\nexit 1")
    write_printer(orch, "nvidia-smi", {"query-gpu": "9.0, 81559, 40000\n" * 8})
    refused = orch("doctor", code=1)
    assert "is in use by" in refused.err
    assert "A check failed." in refused.out


def test_a_check_that_could_not_run_is_not_shown_as_passed(orch, node):
    write_program(orch, "amd-smi", "#!/bin/sh\necho driver not initialized >&2; exit 1")
    result = orch("doctor")
    assert "No check failed." in result.out
    assert result.out.count("not run") == 4
    assert "gpus not checked: amd-smi failed: driver not initialized" in result.err


def test_doctor_reports_on_the_hosts_that_answer_beside_one_that_does_not(orch, sshd):
    orch.write_cluster(**sshd.cluster | {"hosts": [sshd.hosts[0], f"{sshd.hosts[0]}9"]})
    checks = orch("doctor", HEADLINE, "--sim", "--json", code=1).json["checks"]
    assert [c["status"] for c in checks if c["check"] == "reach"] == ["ok", "failed"]
    assert {c["status"] for c in checks if c["host"] == sshd.hosts[0]} <= {"ok", "warning"}


def test_nicctl_is_asked_again_through_sudo_and_its_failure_is_told(orch, node):
    script = f'#!/bin/sh\n[ "$AS_ROOT" ] && echo "{QOS}" || echo No AMD NICs detected'
    write_program(orch, "nicctl", script)
    write_program(orch, "sudo", '#!/bin/sh\nshift; AS_ROOT=1 exec "$@"')
    assert "gave none: No AMD NICs detected" in " ".join(orch("doctor", HEADLINE).err.split())
    node(sudo=True)
    assert {c["status"] for c in orch("doctor", HEADLINE, "--json").json["checks"]} == {"ok"}


def test_the_model_is_judged_as_the_node_has_it_and_on_the_gpus_that_it_has(orch, node):
    """The recipe's own figures, on the MI355X of its label, would pass both times."""
    (orch.model / "model.safetensors.index.json").unlink()
    write_checkpoint(orch.model, LLAMA_70B, {"model.layers.0.mlp": 1200 << 30})
    crowded = ("--conc", "2048", "--set", "decode.limits.max_running_requests=2048")
    (warning,) = orch("doctor", f"{HEADLINE}-tp8", *crowded, "--json").json["diagnostics"]
    assert warning["code"] == "sweep-exceeds-cache"

    write_printer(orch, "amd-smi", amd_smi(mib=128 << 10))
    for command in ("doctor", "up"):
        said = orch(command, f"{HEADLINE}-tp8", code=2).err
        assert "the weights take 150.5 GiB on each GPU of 128 GiB" in said
    assert orch.processes() == []
