"""`orchestrator.api`, as a script uses it."""

import re
import subprocess
import sys

import pytest

from orchestrator import api
from tests.support.system import IDLE_MACHINE, ROOT

TP8 = "dsr1-fp4-disagg-tp8"
SHORT = {"isl": 32, "osl": 8}


@pytest.fixture(autouse=True)
def in_the_tests_folder(orch, monkeypatch):
    orch.write_cluster()
    monkeypatch.chdir(orch.folder)
    monkeypatch.setenv("ORCH_HOME", str(orch.home))
    monkeypatch.setenv("PYTHONPATH", IDLE_MACHINE)


def test_the_examples_in_the_docs_run(orch):
    script = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.S)
    )
    done = subprocess.run([sys.executable, "-c", script], env=orch.env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"unverified" in done.stdout
    assert orch.processes() == []


def test_a_deployment_is_changed_swept_and_found_again_with_nothing_printed(orch, capfd):
    events = []
    with api.up(TP8, sim=True, on_event=events.append) as deployment:
        before = {p.name: p.pid for p in deployment.status().processes}
        deployment.change({"decode.workers": 2})
        after = {p.name: p.pid for p in api.attach().status().processes}
        assert [name for name in after if after[name] != before.get(name)] == ["decode-1"]
        run = deployment.sweep(concurrency=[2, 4], **SHORT, out="a", on_event=events.append)
    assert run.points == api.load_run("a").points
    assert [past.out for past in api.runs()] == [orch.folder / "a"]
    assert run.points == [event.point for event in events if isinstance(event, api.PointMeasured)]
    assert run.points[0].hosts["decode-1"] == orch.hosts[2]
    assert (orch.processes(), api.down()) == ([], [])
    assert capfd.readouterr() == ("", "")
    with pytest.raises(api.InputError, match="is not up"):
        deployment.status()


def test_a_cancelled_run_keeps_its_points_and_leaves_nothing_and_resumes_from_its_folder(orch):
    token = api.CancelToken()

    def stop_after_a_point(event):
        if isinstance(event, api.PointMeasured):
            token.cancel()

    topology = orch.write("t.yaml", f"extends: {TP8}")
    changes = {"sweep": {"concurrency": [2, 4], **SHORT}, "decode.mtp": 1}
    with pytest.raises(api.Cancelled):
        api.run(topology, sim=True, set=changes, out="a", on_event=stop_after_a_point, cancel=token)
    (first,) = api.load_run("a").points
    assert orch.processes() == []

    topology.unlink()
    points = orch("run", "--resume", "--out", "a", "--json").json["points"]
    assert [(p["max_concurrency"], p["isl"]) for p in points] == [(2, 32), (4, 32)]
    assert api.load_run("a").points[0] == first
