"""The nodes of a deployment, which are asked all at once."""

import sys
from collections.abc import Callable, Container, Iterable
from typing import Self, TypeVar

from orchestrator.deploy.allocations import TRANSPORTS, Transport
from orchestrator.deploy.fleet.node import Node
from orchestrator.progress.tasks import attempt_each, for_each
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.schema.cluster import Cluster

T = TypeVar("T")


class Fleet:
    def __init__(self, transport: Transport, nodes: Iterable[Node]) -> None:
        self.transport = transport
        self._nodes = {node.host: node for node in nodes}

    def __getitem__(self, host: str) -> Node:
        return self._nodes[host]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.each(Node.retire)

    def attempt(self, action: Callable[[Node], T]) -> dict[str, T | RunError]:
        """Gives each host's result or failure, once all have one."""
        return attempt_each(lambda host: action(self[host]), self._nodes)

    def each(self, action: Callable[[Node], T], only: Container[str] | None = None) -> dict[str, T]:
        """Gives each host's result. If any host fails, one error reports all the failures."""
        hosts = [host for host in self._nodes if only is None or host in only]
        return for_each(lambda host: action(self[host]), hosts)


def connect(cluster: Cluster, hosts: Iterable[str]) -> Fleet:
    """No host is contacted until its node is first asked something."""
    transport = TRANSPORTS[cluster.transport](cluster)
    python = cluster.agent_python or (sys.executable if cluster.transport == "local" else "python3")
    return Fleet(transport, (Node(host, transport, python, cluster.work_dir) for host in hosts))
