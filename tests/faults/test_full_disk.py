"""The controller's disk fills up, on a real file system that is small."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.system import require


@pytest.fixture
def disk(rig):
    """A small disk that holds orch's home and the results. Only the controller sees it."""
    (point := rig.orch.folder / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=2m small "$0" && echo && exec cat'
    command = [require("unshare"), "--mount", "sh", "-c", mount, point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        inside = [require("nsenter"), "--mount", f"--target={holder.pid}", f"--wdns={point}"]
        rig.orch.prefix = [*rig.orch.prefix, *inside]
        rig.orch.env |= {
            "ORCH_HOME": str(point / "home"),
            "ORCH_CLUSTER": str(rig.orch.folder / "cluster.yaml"),
            "TMPDIR": str(rig.orch.folder),
        }
        yield Path(f"/proc/{holder.pid}/root{point}")


def fill(disk):
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(4 << 20))


def test_in_a_sweep_no_point_is_lost_and_down_still_works(rig, disk):
    rig.do("up")
    sweep = rig.hold("sweep", "sweep")
    fill(disk)
    rig.release()
    said = rig.orch.finish(sweep, code=1).err
    assert "No space left on device" in said
    points = [*disk.glob("run/points/*.json"), Path(re.search(r"is safe in (\S+)", said)[1])]
    assert [json.loads(path.read_text())["completed"] for path in points] == [16, 16]
    rig.orch("down")
    assert list(disk.glob("home/deployments/*")) == []
    rig.network.assert_clean()

    fill(disk)
    assert "No space left on device" in rig.do("up", code=1).err
    rig.network.assert_clean()


def test_during_a_load_the_run_fails_and_leaves_nothing(rig, disk):
    run = rig.hold("load", "run")
    fill(disk)
    rig.release()
    assert "No space left on device" in rig.orch.finish(run, code=1).err
    rig.network.assert_clean()


def test_down_leaves_on_the_nodes_the_logs_that_it_cannot_save(rig, disk):
    rig.do("up")
    fill(disk)
    result = rig.orch("down")
    assert "Not all its logs were saved" in result.out
    left = re.findall(r"It is still on \S+, as (\S+)", result.err)
    assert [bool(Path(log).read_text()) for log in left] == [True] * 3
    assert rig.orch.processes() == []


def test_down_stops_everything_with_a_home_that_is_read_only(rig, disk):
    rig.do("up")
    remount = [*rig.orch.prefix, "mount", rig.orch.folder / "disk", "-o"]
    subprocess.run([*remount, "remount,ro"], check=True)
    assert "is stopped, but its record could not be removed" in rig.orch("down", code=1).err
    assert rig.orch.processes() == []
    subprocess.run([*remount, "remount,rw"], check=True)
    assert "before it was taken down" not in rig.orch("down").err
    assert len(list(disk.glob("home/logs/*/*.log"))) == 3
    rig.network.assert_clean()
