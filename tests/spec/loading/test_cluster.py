import pytest

from orchestrator.spec.assets import TOPOLOGIES
from orchestrator.spec.loading.cluster import load_cluster
from orchestrator.spec.schema.hostlist import expand_hosts


@pytest.mark.parametrize(
    ("written", "hosts"),
    [
        ("node[08-10]", ["node08", "node09", "node10"]),
        ("n[1,3-4],login", ["n1", "n3", "n4", "login"]),
        ("r[1-2]n[1-2].lab", ["r1n1.lab", "r1n2.lab", "r2n1.lab", "r2n2.lab"]),
        ("a b, c", ["a", "b", "c"]),
        (["10.0.0.[9-10]", "b"], ["10.0.0.9", "10.0.0.10", "b"]),
    ],
)
def test_host_lists(written, hosts):
    assert expand_hosts(written) == hosts


def test_the_example_loads_and_hosts_can_be_replaced():
    example = TOPOLOGIES / "clusters" / "example.yaml"
    assert len(load_cluster(example).spec.hosts) == 4
    assert load_cluster(example, hosts="a,b").spec.hosts == ["a", "b"]


def test_ssh_files_are_relative_to_the_cluster_file(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text("hosts: a\nssh: {identity_file: keys/id}")
    assert load_cluster(path).spec.ssh.identity_file == str(tmp_path / "keys" / "id")
