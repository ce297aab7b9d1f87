"""How long the preflight takes on many SSH hosts, beside only connecting to them.

usage: .venv/bin/python scripts/benchmarks/preflight_speed.py

The hosts are loopback addresses of real sshd servers, so one machine does the work of both ends.
"""

import contextlib
import importlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.deploy.allocations import allocation_of
from orchestrator.deploy.controller import Controller
from orchestrator.deploy.prepare import examine_for
from orchestrator.deploy.store import DeploymentStore
from orchestrator.progress.reporter import Reporter
from orchestrator.progress.tasks import for_each
from orchestrator.spec.loading.cluster import ClusterFile, load_cluster
from orchestrator.spec.loading.overrides import parse_override
from orchestrator.spec.loading.suite import load_suite

HOST_COUNTS = (16, 32, 64)
ADDRESSES_TO_AN_SSHD = 16
ROUNDS = 3


def connect(cluster: ClusterFile, store: DeploymentStore) -> None:
    allocation = allocation_of(cluster.spec)

    def run_one_command(host: str) -> None:
        with contextlib.closing(allocation.open(host, ["echo"])) as channel:
            assert channel.receive(60)

    for_each(run_one_command, cluster.spec.hosts)


def preflight(cluster: ClusterFile, store: DeploymentStore) -> None:
    workers = parse_override(f"decode.workers={len(cluster.spec.hosts) - 1}")
    suite = load_suite("dsr1-fp4-disagg", [workers])
    findings, _ = examine_for(Controller(store, Reporter()), suite, cluster, simulated=True)
    assert not [
        result for found in findings.values() for result in found if result.status == "failed"
    ]


def seconds(
    action: Callable[[ClusterFile, DeploymentStore], None], cluster: ClusterFile, home: Path
) -> float:
    start = time.perf_counter()
    action(cluster, DeploymentStore(home))
    return time.perf_counter() - start


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    sshd = importlib.import_module("tests.support.sshd").Sshd
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        folder, hosts, config = Path(name), [], ""
        for number in range(max(HOST_COUNTS) // ADDRESSES_TO_AN_SSHD):
            server = running.enter_context(sshd(folder / str(number), ADDRESSES_TO_AN_SSHD))
            hosts += server.hosts
            (known := folder / f"known{number}").write_text(server.known_hosts.read_text())
            config += f"Host {' '.join(server.hosts)}\nPort {server.port}\n"
            config += f"IdentityFile {server.identity}\nUserKnownHostsFile {known}\n"
        (folder / "config").write_text(config)
        site = {"ssh": {"config": "config"}, "work_dir": name, "agent_python": sys.executable}
        for count in HOST_COUNTS:
            (path := folder / "cluster.yaml").write_text(
                json.dumps(site | {"hosts": hosts[:count]})
            )
            cluster = load_cluster(path)
            rounds = [
                [seconds(each, cluster, folder) for each in (connect, preflight)]
                for _ in range(ROUNDS)
            ]
            bare, full = map(statistics.median, zip(*rounds, strict=True))
            times = f"connect {bare:.2f} s, preflight {full:.2f} s"
            print(f"{count} hosts: {times}, {full / bare:.1f} times as long")


if __name__ == "__main__":
    main()
