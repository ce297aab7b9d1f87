"""Deployments of the simulator inside real Apptainer."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cli import SHORT
from tests.support.node import PYTHON, amd_smi, write_model, write_printer, write_program
from tests.support.plans import HEADLINE
from tests.support.system import ROOT, own_network

AWKWARD = 'it\'s $HOME `id` "a,b"\n\\'


def test_it_serves_from_inside_the_image_with_its_values_intact(orch, image):
    options = {"mounts": ["/usr:ro", "/etc:ro"], "container_args": ["--no-privs"]}
    orch.write_cluster(container="apptainer", env={"AWKWARD": AWKWARD}, **options)

    assert (
        "there is no image /nowhere"
        in orch("up", HEADLINE, "--sim", "--set", "image=/nowhere", code=1).err
    )
    orch("up", HEADLINE, "--sim", "--set", f"image={image}")
    engine = psutil.Process(orch.status()["decode-0"]["pid"])
    assert "orchestrator.node.simulator" in engine.cmdline()
    assert os.path.exists(f"/proc/{engine.pid}/root/only-in-the-image")
    assert engine.environ()["AWKWARD"] == AWKWARD
    assert "80/80" in orch("sweep", "--conc", "8", *SHORT).out
    orch("down")
    assert orch.processes() == []


@pytest.fixture
def cluster(orch, image):
    """Writes a cluster whose model is links to ../../blobs, as in Hugging Face's cache."""
    write_printer(orch, "amd-smi", amd_smi())
    model = write_model(orch.folder / "hub" / "snapshots")
    (blobs := orch.folder / "hub" / "blobs").mkdir()
    for file in list(model.iterdir()):
        file.rename(blobs / file.name)
        file.symlink_to(f"../../blobs/{file.name}")
    python = write_program(orch, "engine", PYTHON)
    shared = {"/usr", "/etc", sys.prefix, sys.base_prefix, str(ROOT), str(python.parent)}
    keys = {"container": "apptainer", "python": str(python), "model_dir": str(model.parent)}
    keys |= {"mounts": [f"{path}:ro" for path in sorted(shared)], "container_args": ["--no-privs"]}
    return lambda **more: orch.write_cluster(**keys | more)


def test_a_cached_model_and_the_nodes_token_and_cache_are_there_inside(orch, image, cluster):
    cluster(rdma_devices=[])
    orch.env |= {"HF_TOKEN": "hf_of_the_node", "HF_HOME": str(orch.write("hf/mine", "").parent)}
    draft = "decode.flags.tokenizer-path=some/tokenizer"
    assert "contents" not in orch("up", HEADLINE, "--set", f"image={image}", "--set", draft).err
    engine = psutil.Process(orch.status()["decode-0"]["pid"])
    env, root = engine.environ(), f"/proc/{engine.pid}/root"
    assert env["HF_TOKEN"] == "hf_of_the_node"
    assert Path(f"{root}/blobs/config.json").read_text() == "{}"
    assert Path(f"{root}{env['HF_HOME']}/mine").exists()
    orch("down")


def test_secrets_get_inside_and_onto_no_command_line(orch, image, cluster):
    cluster(rdma_devices=[], container_args=["--no-privs", "--env", "A=1,DB_PASSWORD=hushed 1"])
    lines = [
        f"extends: {HEADLINE}",
        f"image: {image}",
        "setup: |",
        "  REDIS_PASS=hushed3",
        '  echo "set up with ${#REDIS_PASS} letters"',
        "wrapper: [env, !env 'WRAPPED=${WORD}']",
        "env: {PLAIN: !env WORD}",
    ]
    orch.env["WORD"] = "hushed2"
    orch("up", orch.write("t.yaml", "\n".join(lines)))
    env = psutil.Process(orch.status()["decode-0"]["pid"]).environ()
    assert (env["A"], env["DB_PASSWORD"], env["WRAPPED"]) == ("1", "hushed 1", "hushed2")
    assert "hushed" not in str([process.cmdline() for process in orch.processes()])
    assert "set up with 7 letters" in orch("logs", "decode-0", "-n", "100").out
    orch("down")


def test_a_config_file_that_is_on_the_host_and_not_in_the_container(orch, image, cluster):
    cluster(rdma_devices=[], container_args=["--no-privs", "--contain"])
    config = orch.write("engine.yaml", "log-level: info")
    changes = ("--set", f"image={image}", "--set", f"flags.config={config}")
    assert f"cannot read {config}" in orch("up", HEADLINE, *changes, code=1).err
    assert orch.processes() == []


def test_a_device_that_the_host_lists_and_the_images_libibverbs_does_not(orch, image, cluster):
    cluster()
    setup = """
        mount -t tmpfs none /sys/class; port=/sys/class/infiniband/ionic_0/ports/1
        mkdir -p $port; echo 4: ACTIVE >$port/state; exec "$@"
    """
    orch.prefix = [*own_network(), "unshare", "--mount", "sh", "-ec", setup, "sh"]
    checks = orch("doctor", HEADLINE, "--set", f"image={image}", "--json", code=1).json["checks"]
    assert {check["status"] for check in checks if check["check"] == "rdma"} == {"ok"}
    failures = {c["detail"] for c in checks if (c["check"], c["status"]) == ("contents", "failed")}
    assert [detail.startswith(f"libibverbs in {image}") for detail in failures] == [True]
