import json
import re
import subprocess
import sys

import pytest

from tests.support.plans import HEADLINE


def test_plan_shows_placement_limits_and_commands(orch):
    out = orch("plan", HEADLINE, "--hosts", "node[01-04]", "--conc", "64,1024").out
    assert "# decode-0 on node02" in out
    assert "export SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK=128\n" in out
    assert "128  max_running_requests // gpus * (mtp + 1)" in out


def test_a_wrong_file_exits_2_with_diagnostics_in_the_json(orch):
    orch.write("mine.yaml", f"extends: {HEADLINE}\ndecode: {{combine_dtype: fp8_direct}}")
    result = orch("plan", "mine.yaml", "--json", code=2)
    found = result.json["diagnostics"][0]
    assert (found["level"], found["file"], found["line"]) == ("error", "mine.yaml", 2)
    assert found["message"] in result.err
    orch("up", "mine.yaml", "--sim", code=2)
    assert not orch.home.exists()


def test_up_with_no_cluster_says_how_to_get_one_or_to_rehearse(orch):
    message = orch("up", HEADLINE, code=2).err
    assert "--cluster" in message
    assert "--sim" in message


def test_the_cluster_is_found_by_option_variable_folder_then_config(orch):
    def first_host(*arguments):
        return orch("plan", HEADLINE, "--json", *arguments).json["processes"][0]["host"]

    orch.write("config/orch/cluster.yaml", "hosts: config[1-2]")
    assert first_host() == "config1"
    orch.write("cluster.yaml", "hosts: folder[1-2]")
    assert first_host() == "folder1"
    orch.env["ORCH_CLUSTER"] = str(orch.write("variable.yaml", "hosts: variable[1-2]"))
    assert first_host() == "variable1"
    assert first_host("--cluster", orch.write("option.yaml", "hosts: option[1-2]")) == "option1"
    assert first_host("--cluster", "none") == "host-1"


def test_an_emitted_script_runs_exactly_the_planned_command(orch):
    record = "import json, os, sys; print(json.dumps([sys.argv, dict(os.environ)]))"
    recorder = orch.write("a python", f"#!{sys.executable}\n{record}")
    recorder.chmod(0o755)
    orch.write_cluster(container="none", python=str(recorder))
    awkward = 'it\'s $HOME `id` "x" {{ 1 }}\n\\'
    group = json.dumps({"env": {"A": awkward}, "flags": {"chat-template": awkward}})
    plan = orch("plan", HEADLINE, "--set", f"decode={group}", "--emit", "out", "--json").json
    for process in plan["processes"]:
        argv, env = json.loads(subprocess.check_output([orch.folder / f"out/{process['name']}.sh"]))
        assert argv == process["argv"]
        assert process["env"].items() <= env.items()
    assert plan["processes"][1]["env"]["A"] == awkward


def test_emit_removes_its_own_stale_scripts_and_nothing_else(orch):
    orch.write("out/mine.sh", "#!/bin/sh\n")
    orch("plan", HEADLINE, "--set", "decode.workers=2", "--emit", "out")
    orch("plan", HEADLINE, "--emit", "out")
    names = {path.stem for path in orch.folder.glob("out/*")}
    assert names == {"mine", "prefill-0", "decode-0", "router"}
    orch("plan", HEADLINE, "--emit", "out/mine.sh", code=2)


def test_markup_in_a_name_stays_text(orch):
    assert "[bold]:smile:[/x]" in orch("plan", HEADLINE, "--set", "name='[bold]:smile:[/x]'").out


def test_init_writes_files_that_compile_and_never_overwrites(orch):
    orch("init")
    planned = orch("plan", "topology.yaml", "--strict", "--json").json
    assert planned["processes"][0]["host"] == "node01"
    orch.write("topology.yaml", "mine")
    assert "Kept" in orch("init").out
    assert (orch.folder / "topology.yaml").read_text() == "mine"


def test_list_names_the_shipped_topologies(orch):
    assert HEADLINE in [found["name"] for found in orch("list", "--json").json["topologies"]]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_output_that_cannot_be_written_is_an_error(orch, options):
    with open("/dev/full", "w") as full:
        command = [orch.program, "plan", HEADLINE, *options]
        done = subprocess.run(command, env=orch.env, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("No space left on device\n  Redirect it to another file.\n")


@pytest.mark.parametrize("wrong", [["plan", HEADLINE, "--nope"], ["plan"], ["nope"]])
def test_a_wrong_command_line_gives_json_too(orch, wrong):
    assert orch(*wrong, "--json", code=2).json["diagnostics"][0]["code"] == "bad-options"


def test_a_rehearsal_can_be_planned(orch):
    too_small = ("plan", HEADLINE, "--set", "decode.parallel=TP1")
    orch(*too_small, code=2)
    orch(*too_small, "--sim")
    assert orch("plan", HEADLINE, "--sim", "--json").json["url"].startswith("http://127.")


@pytest.mark.parametrize(
    "saved",
    [
        b"n1\nn2\n",
        b"# ours\r\nn1 slots=8 max_slots=8\r\n\r\nn2\tslots=8  # new",
        b"n1:8\nn2:8\n",
        b"n1\nn1\nn2\nn2\n",
        "n[1-2]\n".encode("utf-16"),
    ],
)
def test_hosts_may_be_in_a_file(orch, saved):
    (orch.folder / "hosts").write_bytes(saved)
    processes = orch("plan", HEADLINE, "--hosts", "hosts", "--json").json["processes"]
    assert [each["host"] for each in processes] == ["n1", "n2", "n1"]


def test_a_bad_host_is_named_by_its_line(orch):
    orch.write("hosts", "n1\nn[9-1]\n")
    assert "hosts:2" in orch("plan", HEADLINE, "--hosts", "hosts", code=2).err


def test_help_groups_the_commands_in_a_narrow_window_too(orch):
    orch.env["COLUMNS"] = "80"
    printed = subprocess.check_output([orch.program, "--help"], env=orch.env, text=True)
    assert re.search(r"Serve:\n +up .*Measure:\n +sweep ", printed, re.DOTALL)
