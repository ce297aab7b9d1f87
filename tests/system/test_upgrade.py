"""What an earlier release started and stored works with this one."""

import copy
import subprocess
import sys

import pytest

from tests.support.cli import SHORT
from tests.support.system import IDLE_MACHINE, ROOT, require

RELEASES = ["1f27b22"]
TP8 = "dsr1-fp4-disagg-tp8"


@pytest.fixture(params=RELEASES)
def earlier(request, orch):
    """The command of that release, with the same home."""
    archive = subprocess.run(
        [require("git"), "archive", request.param], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs commit {request.param}")
    (source := orch.folder / "release").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=source, check=True)
    # A simulated engine ignores PYTHONPATH, so that release has to start the installed simulator.
    for module in source.glob("orchestrator/**/*.py"):
        text = module.read_text()
        module.write_text(text.replace('"orchestrator.simulator"', '"orchestrator.node.simulator"'))
    orch.write_cluster()
    old = copy.copy(orch)
    old.env = orch.env | {"PYTHONPATH": f"{source}:{IDLE_MACHINE}"}
    where = [sys.executable, "-P", "-c", "import orchestrator; print(orchestrator.__file__)"]
    assert subprocess.check_output(where, env=old.env, text=True).startswith(str(source))
    return old


def test_its_deployment_is_kept_swept_changed_and_stopped_and_its_run_is_read(orch, earlier):
    started = earlier("up", TP8, "--sim", "--json").json["processes"]
    pids = {process["name"]: process["pid"] for process in started}
    earlier("sweep", "--conc", "2", *SHORT, "--out", "old")

    assert {name: (p["pid"], p["state"]) for name, p in orch.status().items()} == {
        name: (pid, "ready") for name, pid in pids.items()
    }
    assert "nothing has changed" in orch("up", TP8, "--sim").err
    orch("sweep", "--conc", "2", *SHORT, "--out", "new")
    assert orch("diff", "old", "new").out == "They are the same.\n"
    assert orch("compare", "old", "new", "--json").json["comparisons"]
    assert "method 1" in orch("sweep", "--resume", "--out", "old", "--conc", "2,4", code=2).err
    resumed = orch("sweep", "--resume", "--out", "new", "--conc", "2,4", "--json").json["points"]
    assert [point["max_concurrency"] for point in resumed] == [2, 4]

    orch("up", TP8, "--sim", "--set", "decode.mtp=1")
    assert orch.status()["prefill-0"]["pid"] == pids["prefill-0"]
    assert "prefill-0 (" in resumed[1]["bottleneck"]["evidence"]  # It was started with no metrics.
    orch("down")
    assert orch.processes() == []
    assert (orch.home / "logs" / TP8 / "prefill-0.log").read_text()


@pytest.mark.parametrize(
    ("earlier", "has_our_method"), [("1f27b22", False), ("4b1b0b7", True)], indirect=["earlier"]
)
def test_its_deployment_is_stopped_at_once_and_its_run_is_resumed_if_measured_alike(
    orch, earlier, has_our_method
):
    earlier("up", TP8, "--sim", "--conc", "2,4")
    earlier("sweep", *SHORT, "--out", "old")
    orch("down")
    assert orch.processes() == []
    (orch.folder / "old/points/isl32-osl8-conc4-r1.json").unlink()
    if has_our_method:
        points = orch("run", "--resume", "--out", "old", "--json").json["points"]
        assert [point["completed"] for point in points] == [20, 40]
    else:
        said = orch("run", "--resume", "--out", "old", code=2).err
        assert ("method 1" in said, "Starting" in said) == (True, False)


@pytest.mark.parametrize("earlier", ["4b1b0b7"], indirect=True)
def test_the_upgrade_alone_restarts_nothing_and_neither_does_another_order_of_flags(orch, earlier):
    interval, seed = ("--set", "flags.stream-interval=4"), ("--set", "flags.random-seed=7")
    started = earlier("up", TP8, "--sim", *interval, *seed, "--json").json["processes"]
    for flags in ((*interval, *seed), (*seed, *interval)):
        assert orch("diff", "running", TP8, *flags).out == "They are the same.\n"
        assert "nothing has changed" in orch("up", TP8, "--sim", *flags).err
    pids = {name: process["pid"] for name, process in orch.status().items()}
    assert pids == {process["name"]: process["pid"] for process in started}
