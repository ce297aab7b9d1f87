"""A process as a SLURM job step of its own."""

from orchestrator.adapters.containers import mpi
from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster

_SRUN, _EVERY_STEP = ("srun", "--overlap"), ("--cpu-bind=none", "--export=ALL")
# These describe the step in which srun itself runs, which has one task on one node.
_OF_OWN_STEP = r"(?!SLURM_(?!CONF|CLUSTER_NAME|JOB_?ID|GPUS$))"
# In a job that asked for a total of GPUs, this variable has one host's share.
_FOR_EVERY_HOST = '[ -z "$SLURM_GPUS" ] || export SLURM_GPUS=$((SLURM_GPUS * $0)); exec "$@"'


def srun_on(host: str, plugin: str = "none") -> list[str]:
    return [
        *_SRUN,
        "--nodes=1",
        "--ntasks=1",
        f"--nodelist={host}",
        f"--mpi={plugin}",
        *_EVERY_STEP,
    ]


def srun_for(process: Process, cluster: Cluster) -> list[str]:
    if not process.spans:
        return srun_on(process.host, cluster.mpi if process.imports_mpi else "none")
    scaled = ("sh", "-c", _FOR_EVERY_HOST, str(len(process.spans))) if process.spans[1:] else ()
    return [*scaled, *_SRUN, *mpi.srun_options(process, cluster), *_EVERY_STEP]


def inside_step(process: Process) -> list[str]:
    """SLURM overwrites a step's GPU masks, so the plan's are set again inside it."""
    masks = [f"{k}={v}" for k, v in process.env.items() if k.endswith("_VISIBLE_DEVICES")]
    return [*(["env", *masks] if masks else []), *(mpi.marking(process) if process.spans else ())]


def srun_env(process: Process, names: list[str]) -> str:
    """Returns the pattern of the node's variables that srun gets, and so passes on."""
    pattern = "|".join([*names, *process.node_variables])
    return f"{_OF_OWN_STEP}({pattern})" if process.spans[1:] else pattern
