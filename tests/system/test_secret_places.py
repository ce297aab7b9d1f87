"""A distinct secret stands in every place that can carry one, and every output is searched."""

import contextlib
import json
import subprocess

import psutil
import pytest

from tests.support.cli import SHORT, sets
from tests.support.planted_secrets import CLUE, Planted, leaks_in


@pytest.fixture
def planted(orch):
    planted = Planted()
    orch.write("t.yaml", planted.topology(orch.write("engine.yaml", planted.engine_file())))
    keys = json.loads(orch.write_cluster().read_text())
    orch.write("cluster.yaml", planted.cluster(keys))
    planted.options = sets(*planted.overrides())
    orch.env |= planted.variables
    return planted


def files_of(orch):
    """All that orch has written, but for the two kinds of file that are private."""
    inputs = {"t.yaml", "cluster.yaml", "engine.yaml", "suite.yaml"}
    paths = (path for path in orch.folder.rglob("*") if path.is_file())
    named = {str(path.relative_to(orch.folder)): path for path in paths}
    return {
        name: path.read_text(errors="replace")
        for name, path in named.items()
        if name not in inputs and not name.startswith(("nodes/", "home/deployments/"))
    }


def command_lines(orch):
    lines = {}
    for process in orch.processes():
        with contextlib.suppress(psutil.Error):
            lines[f"ps {process.pid}"] = " ".join(process.cmdline())
    return lines


def test_a_deployment_and_its_run_folder(orch, planted):
    said = {"up": orch("up", "t.yaml", "--sim", *planted.options, "--json")}
    said |= command_lines(orch)
    decode = psutil.Process(orch.status()["decode-0"]["pid"])
    received = " ".join(decode.environ().values())
    assert [secret for secret in planted.reaching("decode") if secret not in received] == []

    holders = [path for path in orch.folder.glob("*/**/*") if path.is_file()]
    holders = [path for path in holders if CLUE in path.read_text(errors="replace")]
    assert {"log", "planted.json"} <= {path.name for path in holders}
    for path in holders:
        folders = [folder for folder in path.parents if orch.folder in folder.parents]
        assert any(folder.stat().st_mode & 0o077 == 0 for folder in folders), path

    again = orch("up", "t.yaml", "--sim", *planted.options, "--dry-run", "--json")
    assert {change["action"] for change in again.json["changes"]} == {"keep"}
    for command in (
        ["up", "t.yaml", "--sim", "--dry-run"],
        ["sweep", "--conc", "1", *SHORT, "--out", "run", "--json"],
        ["sweep", "--conc", "1,2", *SHORT, "--out", "run", "--resume"],
        ["status", "--json"],
        ["logs", "-n", "200"],
        ["explain", "running"],
        ["explain", "running", "setup"],
        ["diff", "running", "dsr1-fp4-disagg"],
        ["down"],
        ["report", "run"],
        ["export", "run"],
        ["compare", "run", "run"],
        ["runs", "--json"],
    ):
        said[" ".join(command)] = orch(*command)
    assert leaks_in(said | files_of(orch)) == {}


@pytest.mark.real
def test_a_suite_a_search_and_a_failure(orch, planted):
    orch.write("suite.yaml", planted.suite("t.yaml"))
    orch.env |= planted.variables
    small = (*SHORT, "--conc", "1", "--num-prompts", "2", "--no-canary", *planted.options)
    suite = ("--sim", *small, "--entry", "a", "--out", "suite")
    crash = sets("decode.env.ORCH_SIM_FAULT=crash-on-load")
    said = {
        "suite": orch("run", "suite.yaml", *suite),
        "resume": orch("run", "suite.yaml", *suite, "--resume", "--json"),
        "tune": orch("tune", "t.yaml", "--sim", *small, "--gpus", "16", "--out", "search"),
        "failure": orch("run", "t.yaml", "--sim", *small, *crash, "--out", "failed", code=1),
    }
    files = files_of(orch)
    assert {"suite/request.json", "suite/report.html", "search/best.yaml"} <= files.keys()
    assert leaks_in(said | files) == {}


def test_the_command_line_of_orch_itself(orch):
    pauses = orch.write("pauses/load", "").parent
    orch.write_cluster(env={"ORCH_SIM_PAUSES": str(pauses)})
    secrets = sets(f"env.REDIS_PASS={CLUE}-1", f"flags.api-key={CLUE}-2")
    up = orch.start("up", "dsr1-fp8-h200", "--sim", *secrets)
    orch.wait_for_log("server-0", "api_key")
    shown = subprocess.run(
        ["ps", "-ww", "-o", "args=", str(up.pid)], capture_output=True, text=True
    )
    assert "env.REDIS_PASS=" in shown.stdout
    assert CLUE not in shown.stdout
    (pauses / "load").unlink()
    orch.finish(up)
