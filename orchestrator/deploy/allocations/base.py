"""The interface that every kind of allocation implements."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import orchestrator
from orchestrator.deploy.simulation import with_loopback_hosts
from orchestrator.spec.diagnostics import InputError, RunError
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.cluster import Cluster

NO_CLUSTER = InputError.of(
    "no-cluster",
    "there is no cluster to run on",
    "Write a cluster.yaml (`orch init` starts one), or pass --cluster or --hosts.\nUnder SLURM, "
    "use `orch submit`, or run this inside sbatch or salloc.\nTo simulate it on this machine "
    "with no GPU, pass --sim.",
)


class UnreachableError(RunError):
    """A host could not be contacted. The processes on that host may well be running."""


class Channel(Protocol):
    """A connection to a running command: its stdin, and its stdout and stderr merged."""

    def send(self, data: bytes, timeout: float) -> None: ...

    def receive(self, timeout: float) -> bytes:
        """Return the command's next output, or b"" once the command has ended.

        Raise OSError on a timeout or a broken connection.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class HostRequest:
    """What a deployment needs of the hosts that it asks an allocation for."""

    name: str  # the deployment's or the suite's name, under which the hosts are held
    count: int  # how many hosts it needs
    # The draft plans that are to run, which give each host's GPUs and image. A draft plan is
    # compiled before any host is contacted, so its host names may be placeholders.
    plans: Sequence[Plan]
    simulated: bool  # whether simulated engines will run, which need no GPU
    home: Path  # the folder on this machine in which orch keeps its state


class Allocation(ABC):
    """A set of hosts that orch may use, and the way to run commands on them.

    Only `open` must be implemented. The defaults suit hosts that the cluster file lists and that
    are always there. Every command builds a new object from the `Cluster` that `request_hosts`
    returned, so whatever identifies the allocation must be kept in that cluster's keys.
    """

    # Whether every host is the machine that orch itself runs on.
    is_this_machine = False
    # Whether this machine can read the hosts' `work_dir` as its own, so that the servers' logs
    # can still be saved after the hosts have been taken away.
    keeps_logs_on_shared_disk = False
    # The Python on the hosts that runs the agent, unless the cluster file names another.
    agent_python = "python3"
    # The Python on the hosts that has orch installed, for simulated engines and load generators,
    # and the folders that a container must mount to run it. By default they are this machine's.
    orch_python = sys.executable
    orch_folders = (sys.prefix, sys.base_prefix, str(Path(orchestrator.__file__).parents[1]))

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def request_hosts(self, request: HostRequest) -> Cluster:
        """Obtain hosts for a deployment, and return the cluster with those hosts filled in.

        This is called before every launch and every change, so a repeated request must give the
        hosts that the deployment already has. By default the hosts are those of the cluster file,
        and a simulation that has none gets loopback addresses on this machine.
        """
        if self.cluster.hosts:
            return self.cluster
        if not request.simulated:
            raise NO_CLUSTER
        return with_loopback_hosts(self.cluster, request.name, request.count, request.home)

    def release(self, name: str) -> None:  # noqa: B027
        """Give back the hosts that were obtained for the deployment of this name.

        This is called when the deployment, and any that ran beside it in the same suite, has been
        taken down or was never started. It may be called again. By default it does nothing, since
        the hosts belong to the user.
        """

    def has_ended(self) -> bool:
        """Return True if the hosts are known to have been taken away, with all that ran on them."""
        return False

    def is_at_another_site(self) -> bool:
        """Return True if this machine cannot contact the hosts, as on another SLURM cluster."""
        return False

    @abstractmethod
    def open(self, host: str, argv: Sequence[str]) -> Channel:
        """Start a command on a host and return a channel to it, or raise UnreachableError."""

    def start_in_foreground(self, host: str, argv: Sequence[str], stdin: bytes) -> bool:
        """Start the process that supervises a server, if it would not survive as a daemon.

        Some allocations kill all that a command started when that command ends. Such an allocation
        runs `argv` on the host so that it outlives this orch process, and returns True. The default
        starts nothing and returns False, and orch's agent on the host then starts a daemon.
        """
        return False

    def network_name(self, host: str) -> str:
        """Return the DNS name or the address by which other hosts reach this host."""
        return host
