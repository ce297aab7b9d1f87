"""Starts a worker as one MPI launch, with a rank for each GPU of its hosts.

Each host has a process of its own, by which orch finds and stops the ranks there. The process on
the first host is the leader, and the others are followers. Under srun (see `srun.py`), the leader
starts all the ranks, and the followers only wait. Under mpirun, each follower runs Open MPI's
daemon in its own container. mpirun logs in nowhere: it prints each daemon's command, and orch
starts the follower with that command.
"""

import re

from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster

DAEMON = "ORCH_MPI_DAEMON"  # The variable that holds the daemon's command, for a follower.
MARKERS = "ORCH_MPI_MARKERS"  # The variable that holds the agent's name for each host's process.
CALL = "orch-daemon"  # The first word of the log line in which mpirun asks for a daemon.

# These are a follower's commands under srun and under mpirun.
WAIT = ("sh", "-c", "echo Its ranks write to the log of its leader; exec sleep 2147483647")
RUN_DAEMON = (
    "sh",
    "-c",
    f'eval "${{{DAEMON}:?is what mpirun prints after the name of this part}}"',
)

# Open MPI 5 misses a rank's death for as long as a child of that rank holds its output open.
_LOG_DIRECTLY = 'log=/proc/$PPID/fd/1; [ ! -w $log ] || exec >>$log 2>&1; exec "$@"'


def mpirun(process: Process, cluster: Cluster) -> tuple[str, ...]:
    """Return the `mpirun` prefix that runs the leader's command once for each GPU of its worker."""
    # The hosts get made-up names, since mpirun would take two names of one machine for its own.
    hosts = ["localhost", *(f"part-{rank}" for rank in range(1, len(process.spans)))]
    parameters = {
        "plm_rsh_agent": f"echo {CALL}",
        "plm_rsh_no_tree_spawn": "1",
        "if_base_do_not_resolve": "1",
    }
    if interface := cluster.interface_for(process.address):
        # Otherwise Open MPI also tries bridges such as docker0, whose address all nodes share.
        parameters |= {"oob_tcp_if_include": interface, "btl_tcp_if_include": interface}
    argv = ["mpirun", "--allow-run-as-root", "--leave-session-attached", "--bind-to", "none"]
    for name, value in parameters.items():
        argv += ["--mca", name, value]
    argv += ["--host", ",".join(f"{host}:{len(process.gpus)}" for host in hosts)]
    return (*argv, "-np", str(process.mpi_ranks), "sh", "-c", _LOG_DIRECTLY, "sh")


def daemon_in(log: str, follower: Process) -> str | None:
    """Return the command that starts MPI's daemon on another node of a worker, or None.

    `log` is that of the worker's leader, whose mpirun prints the command instead of running it over
    SSH. `follower` is the worker's process on the other node.
    """
    commands = re.findall(rf"^{CALL} part-{follower.rank} +(.+)\n", log, re.MULTILINE)
    return commands[-1] if commands else None
