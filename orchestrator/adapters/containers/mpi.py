"""Starts a worker as one MPI launch, with a rank for each GPU of its hosts.

Each host has a process of its own, by which orch finds and stops the ranks there. Under srun, the
leader's starts all the ranks, and the others only wait. Under mpirun, the others run Open MPI's
daemon in their own containers. mpirun logs in nowhere: it prints each daemon's command, and the
controller starts that.
"""

import re

from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster

DAEMON = "ORCH_MPI_DAEMON"  # This variable holds a follower's command.
MARKERS = "ORCH_MPI_MARKERS"  # This one holds the agent's name for the process on each host.

WAIT = ("sh", "-c", "echo Its ranks write to the log of its leader; exec sleep 2147483647")
RUN_DAEMON = (
    "sh",
    "-c",
    f'eval "${{{DAEMON}:?is what mpirun prints after the name of this part}}"',
)
CALL = "orch-daemon"

# Open MPI 5 misses a rank's death for as long as a child of that rank holds its output open.
_LOG_DIRECTLY = 'log=/proc/$PPID/fd/1; [ ! -w $log ] || exec >>$log 2>&1; exec "$@"'
_MARK_RANK = (
    f'part=$((SLURM_PROCID / $0 + 1)); export ORCH_PROCESS=$(echo "${MARKERS}" | cut -d, -f$part); '
    'exec "$@"'
)


def mpirun(process: Process, cluster: Cluster) -> tuple[str, ...]:
    """Real names are not used, since mpirun would take two names of one machine for its own."""
    parts = ["localhost", *(f"part-{n}" for n in range(1, len(process.spans)))]
    interface = cluster.interface_for(process.address)
    parameters = {
        "plm_rsh_agent": f"echo {CALL}",
        "plm_rsh_no_tree_spawn": "1",
        "if_base_do_not_resolve": "1",
        # Otherwise it also tries bridges such as docker0, which have one address on every node.
        "oob_tcp_if_include": interface,
        "btl_tcp_if_include": interface,
    }
    return (
        *("mpirun", "--allow-run-as-root", "--leave-session-attached", "--bind-to", "none"),
        *(word for name, value in parameters.items() if value for word in ("--mca", name, value)),
        *("--host", ",".join(f"{part}:{len(process.gpus)}" for part in parts)),
        *("-np", str(process.mpi_ranks), "sh", "-c", _LOG_DIRECTLY, "sh"),
    )


def daemon_in(log: str, follower: Process) -> str | None:
    """Finds the command that mpirun has asked for, in the leader's log."""
    found = re.findall(rf"^{CALL} part-{follower.rank} +(.+)\n", log, re.MULTILINE)
    return found[-1] if found else None


def srun_options(process: Process, cluster: Cluster) -> list[str]:
    """Any other distribution would sort the hosts, and the first rank must be on the leader's."""
    hosts = [host for host in process.spans for _ in process.gpus]
    return [
        *(f"--jobid={cluster.slurm_job}",) * bool(cluster.slurm_job),
        *(f"--mpi={cluster.mpi}", f"--ntasks={len(hosts)}", f"--nodelist={','.join(hosts)}"),
        *("--distribution=arbitrary", "--overcommit"),
        *("--kill-on-bad-exit=1", "--wait=1"),  # However one rank ends, the others follow.
    ]


def marking(process: Process) -> tuple[str, ...]:
    """srun's ranks are no children of orch's, so each host's agent knows them only by this."""
    return ("sh", "-c", _MARK_RANK, str(len(process.gpus)))
