"""What a deployment leaves open while it runs, and leaves behind once it is down."""

import re
import subprocess
import threading
from pathlib import Path

import pytest

from orchestrator.deploy.controller import Controller
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.store import DeploymentStore
from orchestrator.progress.reporter import Reporter
from orchestrator.results.store.files import CannotWriteError
from tests.support.cli import sets
from tests.support.system import ROOT, dynamo_cluster


def test_the_traces_of_a_killed_profile_go_with_the_deployment(orch):
    orch.write_cluster()
    orch("up", "dsr1-fp8-h200", "--sim")
    controller = Controller(DeploymentStore(orch.home), Reporter())
    with LiveDeployment(controller, controller.store.get("dsr1-fp8-h200")) as live:
        # It stops once the worker has written a trace, and like a killed command it clears nothing.
        profiler = live.profiler(None, steps=1)
        with pytest.raises(CannotWriteError):
            profiler.capture(orch.write("a-file", "") / "traces", threading.Event())
    folder = Path(profiler._request.folder)
    assert list(folder.iterdir())
    orch("down")
    assert not folder.exists()


@pytest.mark.real
def test_services_and_front_ends_listen_only_on_their_hosts_address(orch, network):
    orch.write_cluster(**network.cluster, **dynamo_cluster())
    changes = sets(
        "prefill.workers=1",
        "frontend={discovery: etcd, event_plane: nats}",
        f"services.mooncake.command=[{ROOT}/.venv-sglang/bin/mooncake_master]",
    )
    orch("up", "smollm2-mocker", *changes, "--no-preflight")
    master = orch.status()["mooncake"]
    in_its_network = ["nsenter", "--net", f"--target={master['pid']}"]
    sockets = subprocess.check_output([*in_its_network, "ss", "-ltnpH"], text=True).splitlines()
    assert len(sockets) > 8
    addresses = [line.split()[3] for line in sockets]
    on_all = {address for address in addresses if re.match(r"0\.0\.0\.0:|\*:|\[::\]:", address)}
    assert on_all <= {f"0.0.0.0:{master['port'] + 1}"}  # Its metadata server ignores its host.
