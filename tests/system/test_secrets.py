"""A token reaches the servers, and nothing that another user or a reader of results can see."""

import subprocess

import pytest
import requests

from tests.support.cli import SHORT

KEY, TOKEN = "key-'$x'-hushed", "hf_" + "hushed" * 6


@pytest.fixture
def secretive(orch):
    orch.write_cluster()
    orch.env |= {"API_KEY": KEY, "INNOCENT": TOKEN}
    lines = [
        "extends: dsr1-fp4-disagg-tp8",
        "flags: {api-key: !env API_KEY, log-level: info}",
        "router: {flags: {api-key: !env API_KEY}}",
        "env: {INNOCENT: !env INNOCENT}",
    ]
    orch.write("t.yaml", "\n".join(lines))
    return orch


def test_in_no_command_line_log_message_or_run_folder(secretive):
    orch = secretive
    said = [orch("up", "t.yaml", "--sim")]
    commands = [process.cmdline() for process in orch.processes()]
    assert "--api-key" in str(commands)
    assert "hushed" not in str(commands)
    info = f"http://{orch.hosts[1]}:8000/server_info"
    assert requests.get(info, timeout=30).status_code == 401
    assert requests.get(info, headers={"Authorization": f"Bearer {KEY}"}, timeout=30).ok

    said += [orch("sweep", "--conc", "1", *SHORT, "--out", "run"), orch("logs")]
    assert "api_key=" in said[-1].out
    crash = ("--set", "decode.env.ORCH_SIM_FAULT=crash-on-load")
    said += [orch("up", "t.yaml", "--sim", *crash, code=1), orch("plan", "t.yaml")]
    assert "hushed" not in str(said)
    assert {path.stat().st_mode & 0o777 for path in orch.home.glob("deployments/*")} == {0o600}
    orch("down")
    files = [path for path in orch.folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"hushed" in path.read_bytes()] == []


def test_emitted_scripts_take_them_from_the_environment(secretive):
    orch = secretive
    orch.write("sglang/launch_server.py", "import os, sys; print(os.environ['INNOCENT'], sys.argv)")
    orch.write_cluster(container="none")
    orch("plan", "t.yaml", "--emit", "scripts")
    script = orch.folder / "scripts" / "decode-0.sh"
    assert "hushed" not in script.read_text()
    options = {"cwd": orch.folder, "capture_output": True, "text": True}
    printed = subprocess.run([script], env=orch.env, **options).stdout
    assert printed.startswith(TOKEN)
    assert f"'--api-key', {KEY!r}" in printed
    assert "export it first" in subprocess.run([script], **options).stderr


def test_one_that_is_given_with_set_stays_out_of_the_job_script(orch):
    result = orch("submit", "dsr1-fp4-disagg", "--print", "--set", f"env.HF_TOKEN={TOKEN}")
    assert "--set=env.HF_TOKEN=!env HF_TOKEN" in result.out
    nested = orch("submit", "dsr1-fp4-disagg", "--set", f"env={{HF_TOKEN: {TOKEN}}}", code=2)
    assert "hushed" not in str([result, nested])
