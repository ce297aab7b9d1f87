"""Host files as people have them."""

import pytest

from orchestrator.api.arguments import inputs_from
from orchestrator.spec.diagnostics import InputError

NAMES, ADDRESSES = "node01,node02", "10.0.0.1,10.0.0.2"
ETC_HOSTS = """127.0.0.1\tlocalhost
::1 localhost ip6-localhost ip6-loopback
ff02::1 ip6-allnodes

10.0.0.1 node01.cluster node01  # the first
10.0.0.2 node02.cluster node02
"""


def hosts_in(tmp_path, text):
    (path := tmp_path / "hosts.txt").write_text(text)
    return inputs_from(None, hosts=path).hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("10.0.0.1 node01\n10.0.0.2 node02", ADDRESSES),
        ("10.0.0.1 node01", "10.0.0.1"),
        (ETC_HOSTS, ADDRESSES),
        ("10.0.0.1 192.168.0.1\n10.0.0.2 192.168.0.2", ADDRESSES),
        ("node01 10.0.0.1\nnode02 10.0.0.2", NAMES),
        ("node01,8\nnode02,8", NAMES),
        ("node01;8;MI355X\nnode02;8;H200", NAMES),
        ("node01 prefill\nnode02 decode", NAMES),
        ("node01 prefill", "node01"),
        ("prefill: node01\ndecode: node02", NAMES),
        ("node01 rack-a\nnode02 rack-a", NAMES),
        ("node01 node01-ib\nnode02 node02-ib", NAMES),
        ("      8 node01\n      8 node02", NAMES),
        ("node01 slots=8 max_slots=8\nnode02:8\nnode01", NAMES),
        ("[gpu]\nnode01 ansible_host=10.0.0.1\nnode02 ansible_user=me", NAMES),
        ("host,gpus\nnode01,8\nnode02,8", NAMES),
        ("host,gpus\nnode01,8\nnode02,8\nTotal,16", NAMES),
        ("hostname\nnode01\nnode02", NAMES),
        ('Our GPUs\n\nRack;IP;Host name\n"a; top";10.0.0.1;"node01"\nb;;node02\n;;', NAMES),
        ("NODELIST NODES PARTITION STATE\nnode[01-02] 2 gpu* idle", NAMES),
        ("| host | role |\n|---|---|\n| node01 | a |\n| node02 | b |", NAMES),
        ("node01 node02", NAMES),
        ("node[01,02] 8", NAMES),
        ("node01, node02\nnode03, node04", f"{NAMES},node03,node04"),
        ("gpu-a gpu-b\ngpu-c", "gpu-a,gpu-b,gpu-c"),
        ("alpha,beta", "alpha,beta"),
        ("head\nworker", "head,worker"),
        ("localhost", "localhost"),
    ],
)
def test_each_host_is_read_once_and_nothing_else_is(tmp_path, text, hosts):
    assert hosts_in(tmp_path, text) == hosts


def test_a_column_that_could_be_more_hosts_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'hosts.txt:1: "rack1" could be another host'):
        hosts_in(tmp_path, "node01 rack1\nnode02 rack2")
