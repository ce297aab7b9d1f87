"""What a deployment leaves open while it runs, and leaves behind once it is down."""

import re
from pathlib import Path

import pytest

from tests.support.cli import SHORT, sets
from tests.support.system import ROOT, dynamo_cluster, eventually


def test_the_traces_of_a_killed_profile_go_with_the_deployment(orch):
    orch.write_cluster()
    orch("up", "dsr1-fp8-h200", "--sim")
    profile = orch.start("profile", *SHORT)

    def written():
        traces = Path("/tmp").glob("orch-traces-*/*")
        notes = "".join(path.read_text() for path in orch.folder.glob("nodes/*/*/*/traces.json"))
        return [trace for trace in traces if str(trace.parent) in notes]

    eventually(written)
    profile.kill()
    (trace,) = written()
    orch("down")
    assert not trace.parent.exists()


@pytest.mark.real
def test_services_and_front_ends_listen_only_on_their_hosts_address(orch, network):
    orch.write_cluster(**network.cluster, **dynamo_cluster())
    changes = sets(
        "prefill.workers=1",
        "frontend={discovery: etcd, event_plane: nats}",
        f"services.mooncake.command=[{ROOT}/.venv-sglang/bin/mooncake_master]",
    )
    orch("up", "smollm2-mocker", *changes, "--no-preflight")
    table = Path(f"/proc/{orch.status()['mooncake']['pid']}/net/tcp").read_text()
    listening = re.findall(r"^ *\d+: (\w{8}):\w+ \w+:\w+ 0A", table, re.MULTILINE)
    assert len(listening) > 8
    assert "00000000" not in listening
