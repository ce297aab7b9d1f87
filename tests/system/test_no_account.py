"""A uid with no entry in /etc/passwd, as in many containers."""

import os
import subprocess

import psutil
import pytest

from tests.support.cli import SHORT
from tests.support.system import require

SERVER = "dsr1-fp8-h200"


@pytest.fixture
def nameless(orch):
    """In a user namespace of its own, orch has another uid and can still use the test's files."""
    orch.prefix = [require("unshare"), "--user", "--map-user=54321", "--map-group=54321"]
    if subprocess.run([*orch.prefix, "true"]).returncode and not os.environ.get("CI"):
        pytest.skip("it needs user namespaces")
    for name in ("USER", "LOGNAME", "LNAME", "USERNAME", "HOME", "XDG_CONFIG_HOME"):
        orch.env.pop(name, None)
    return orch


def test_on_this_machine_the_server_gets_a_name_too(nameless):
    nameless.write_cluster()
    nameless("up", SERVER, "--sim")
    assert psutil.Process(nameless.status()["server-0"]["pid"]).environ()["USER"] == "54321"
    nameless("sweep", "--conc", "1", *SHORT)
    nameless("down")
    del nameless.env["ORCH_HOME"]
    assert "Export ORCH_HOME" in nameless("status", code=2).err


def test_over_ssh_which_openssh_would_refuse(nameless, sshd):
    ssh = sshd.cluster["ssh"] | {"user": psutil.Process().username()}
    nameless.write_cluster(**sshd.cluster | {"ssh": ssh, "hosts": sshd.hosts[:1]})
    checks = nameless("doctor", SERVER, "--sim", "--json").json["checks"]
    assert [check["status"] for check in checks if check["check"] == "reach"] == ["ok"]
    sshd.trust(sshd.new_key("another"))
    assert "cannot log in" in nameless("doctor", SERVER, "--sim", code=1).err
