import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cli import FORKS, Orch, OrchInProcess
from tests.support.fake_cluster import FakeCluster
from tests.support.sshd import Sshd

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Under nohup or in the background these are ignored, and children would inherit that.
for ignored in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(ignored) == signal.SIG_IGN:
        signal.signal(ignored, lambda *_: None)


def pytest_collection_modifyitems(items):
    # The long tests go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.parent.name not in ("system", "faults", "docs"))
    # Otherwise each full collection would visit every library and every test.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    FORKS.close()


@pytest.fixture
def orch(tmp_path, request):
    """The command, with a home and a working directory of its own."""
    if request.path.parent.name not in ("system", "faults", "real", "docs"):
        yield OrchInProcess(tmp_path, request.getfixturevalue("capfd"))
        return
    runner = Orch(tmp_path)
    yield runner
    runner.clean_up()


@pytest.fixture
def fake(tmp_path):
    return FakeCluster(tmp_path)


@pytest.fixture
def sshd(tmp_path):
    """Four real SSH hosts on loopback addresses that no other test uses."""
    with Sshd(tmp_path / "sshd") as server:
        yield server


@pytest.fixture
def ssh_orch(sshd, orch):
    """`orch` with a cluster.yaml of those hosts."""
    orch.write_cluster(**sshd.cluster)
    return orch
