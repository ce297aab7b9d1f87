"""The outside world of one orch command, which is passed in so that tests can replace it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from orchestrator.deploy.fleet import Fleet, connect
from orchestrator.deploy.store import DeploymentStore
from orchestrator.progress.reporter import Reporter
from orchestrator.spec.schema.cluster import Cluster


@dataclass(frozen=True)
class Controller:
    """What a command works with: the store of deployments, its output, and a way to reach hosts.

    A controller belongs to no particular deployment.
    """

    store: DeploymentStore
    reporter: Reporter
    connect: Callable[[Cluster, Iterable[str]], Fleet] = connect
    # True in a lane of a suite or a search. The campaign holds the hosts for all its lanes, so a
    # lane neither requests nor releases any.
    borrows_hosts: bool = False
