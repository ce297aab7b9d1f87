"""The `srun` command that runs a process, or all the MPI ranks of a worker, as a SLURM job step."""

from orchestrator.adapters.containers import mpi
from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster

_SRUN = ("srun", "--overlap")
_COMMON_OPTIONS = ("--cpu-bind=none", "--export=ALL")
# This look-ahead excludes the variables that describe the step in which srun itself runs. That
# step has one task on one node, which would limit a step over several hosts.
_NOT_OF_OUTER_STEP = r"(?!SLURM_(?!CONF|CLUSTER_NAME|JOB_?ID|GPUS$))"
# In a job that asked for a total of GPUs, SLURM_GPUS has one host's share. $0 is the host count.
_MULTIPLY_GPUS = '[ -z "$SLURM_GPUS" ] || export SLURM_GPUS=$((SLURM_GPUS * $0)); exec "$@"'
# srun's ranks are not children of the agent, which can recognize them only by this variable. $0 is
# the number of ranks on each host.
_MARK_RANK = (
    "part=$((SLURM_PROCID / $0 + 1)); "
    f'export ORCH_PROCESS=$(echo "${mpi.MARKERS}" | cut -d, -f$part); exec "$@"'
)


def one_task_on(host: str, mpi_plugin: str = "none") -> list[str]:
    """Return the `srun` command and options for a step of one task on this host."""
    placement = ("--nodes=1", "--ntasks=1", f"--nodelist={host}")
    return [*_SRUN, *placement, f"--mpi={mpi_plugin}", *_COMMON_OPTIONS]


def command_for(process: Process, cluster: Cluster) -> list[str]:
    """Return the `srun` command and options that run a process, or under MPI all of its ranks."""
    if not process.spans:
        return one_task_on(process.host, cluster.mpi if process.imports_mpi else "none")
    argv = ["sh", "-c", _MULTIPLY_GPUS, str(len(process.spans))] if len(process.spans) > 1 else []
    argv += _SRUN
    if cluster.slurm_job:
        argv.append(f"--jobid={cluster.slurm_job}")
    host_of_each_rank = [host for host in process.spans for _ in process.gpus]
    return [
        *argv,
        f"--mpi={cluster.mpi}",
        f"--ntasks={len(host_of_each_rank)}",
        f"--nodelist={','.join(host_of_each_rank)}",
        # Any other distribution would sort the hosts, and the first rank must be on the leader's.
        "--distribution=arbitrary",
        "--overcommit",
        # However one rank ends, the others follow.
        "--kill-on-bad-exit=1",
        "--wait=1",
        *_COMMON_OPTIONS,
    ]


def wrapper_in_step(process: Process) -> list[str]:
    """Return a command prefix that sets, inside a SLURM step, variables that srun cannot pass on.

    These are the `*_VISIBLE_DEVICES` variables, which SLURM overwrites, and the variable by which
    orch recognizes the process of each MPI rank.
    """
    masks = [
        f"{name}={value}"
        for name, value in process.env.items()
        if name.endswith("_VISIBLE_DEVICES")
    ]
    words = ["env", *masks] if masks else []
    if process.spans:
        words += ["sh", "-c", _MARK_RANK, str(len(process.gpus))]
    return words


def inherited_variables(process: Process, patterns: list[str]) -> str:
    """Return a regex for the names of the node's variables that srun passes on to a process.

    It matches `patterns` and the process's `node_variables`. For a worker that spans nodes under
    MPI, it leaves out the variables that describe an enclosing SLURM step.
    """
    pattern = "|".join([*patterns, *process.node_variables])
    return f"{_NOT_OF_OUTER_STEP}({pattern})" if len(process.spans) > 1 else pattern
