"""A command as the node agent runs it, and the runtime that wraps nothing."""

import csv
import io
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.adapters.containers import mpi, steps
from orchestrator.node.agent.supervisor import INHERITED
from orchestrator.spec.plan import Model, Process
from orchestrator.spec.schema.cluster import Cluster

MODEL_MOUNT = "/models"

Command = tuple[str, ...]

SETUP_FAILED = "The set-up script failed"
# These take the set-up script as $0.
SET_UP = f'sh -ec "$0" || {{ echo "{SETUP_FAILED} with status $?" >&2; exit 1; }}'
# Processes with no container share what they install, so they take turns.
_SET_UP_IN_TURN = (
    'root=$1/orch-$(id -u); shift; mkdir -p -m 700 "$root" && '
    f'{{ flock 9 && {SET_UP}; }} 9>>"$root/setup.lock"'
)


@dataclass(frozen=True)
class ContainerCommands:
    """How to reach a container whose processes belong to a daemon."""

    find: Command
    print_pid: Command  # this and the next two take the id that `find` prints
    remove: Command
    enter: Command  # A command follows the id, and runs inside.


@dataclass(frozen=True)
class Launch:
    argv: Command
    env: dict[str, str]
    container: ContainerCommands | None = None
    # A runtime's client needs the user's environment, or the names in it that match `client_env`.
    is_client: bool = False
    is_parent: bool = False  # whether the launched process runs the engine as its child
    client_env: str = ".*"
    # Each of these variables gets the value of the node's variable that it is mapped to.
    copied_env: dict[str, str] = field(default_factory=dict)


class Mount(NamedTuple):
    source: str  # a path, or the name of a Docker volume
    target: str
    is_readonly: bool = False


class Runtime:
    sets_limits = False  # on files and locked memory, so that the user's own do not matter
    pulls_at_start = True  # if the image is missing
    shows_processes = True  # to the agent on the node, which judges their progress and ports
    shares_images = False  # whether one node's pull may serve the others
    # Whether root starts its containers, which are then outside a SLURM job's cgroup.
    is_run_by_root = False
    keeps_setup = False  # What a set-up script does lasts for the job, and only in the container.
    env_options: tuple[str, ...] = ()  # These set a variable, if they stand in `container_args`.

    def __init__(self, cluster: Cluster, image: str, setup: str = "") -> None:
        self.cluster, self.image, self.setup = cluster, image, setup
        self.script = setup  # what stands for the set-up script on a command line

    def launch(self, process: Process, model: Model | None, deployment_id: str) -> Launch:
        """Wraps the process. With no `model`, the container gets no weights and no devices."""
        argv = self.command(process)
        if not (process.spans and self.mpi_by_srun) or process.follows_mpi_leader:
            return Launch(argv, process.env)
        step = (*steps.srun_for(process, self.cluster), *steps.inside_step(process))
        inherited = steps.srun_env(process, [*sorted(INHERITED), "SLURM_.*"])
        return Launch((*step, *argv), process.env, is_client=True, client_env=inherited)

    @property
    def mpi_by_srun(self) -> bool:
        return self.cluster.runs_job_steps

    def command(self, process: Process) -> Command:
        """Returns what runs inside the container."""
        argv = process.argv
        if process.follows_mpi_leader and self.mpi_by_srun:
            return mpi.WAIT
        if process.spans and not self.mpi_by_srun:
            argv = mpi.RUN_DAEMON if process.rank else (*mpi.mpirun(process, self.cluster), *argv)
        return (*self.set_up(), *argv) if self.setup else argv

    def set_up(self) -> Command:
        """Returns the words that run the set-up script, and then the command that follows them."""
        return ("sh", "-c", f'{_SET_UP_IN_TURN} && exec "$@"', self.script, self.cluster.work_dir)

    def variables_in(self, value: str) -> dict[str, str]:
        """Reads the value of one of `env_options`."""
        name, equals, text = value.partition("=")
        return {name: text} if equals and name.isidentifier() else {}

    def cluster_remedy(self) -> str:
        """What the cluster file lacks for this runtime, as a remedy."""
        return ""

    def check_access(self) -> Command | None:
        return None

    def inspect_image(self) -> Command | None:
        """It fails if the image is not there, and prints its sha256 digest if one is known."""
        return None

    def pull_image(self, host: str) -> Command | None:
        return None

    def mounts(self, model: Model | None, process: Process | None = None) -> list[Mount]:
        found = []
        if model and self.cluster.model_dir:
            found.append(Mount(self.cluster.model_dir, MODEL_MOUNT))
        if model and model.host_folder == model.path:
            found.append(Mount(model.path, model.path))
        for mount in self.cluster.mounts:
            paths = [part for part in mount.split(":") if part.startswith("/")]
            found.append(Mount(paths[0], paths[-1], mount.endswith(":ro")))
        if not process:
            return found
        found += [Mount(*mount) for mount in process.node_mounts]
        # Only a folder that a variable names is shared. Root would leave files in any other.
        found += [Mount(path, path) for path in process.folders if path in process.env.values()]
        return found + [Mount(path, path, True) for path in process.files]


class OwnContainer(Runtime):
    """Each process gets a fresh container on its own node."""

    mpi_by_srun = False  # srun cannot start a rank inside such a container.

    def set_up(self) -> Command:
        return ("sh", "-c", f'{SET_UP}; exec "$@"', self.script)


def bind_option(mount: Mount) -> str:
    """The value of --mount, which is a CSV row. Unlike --volume, it creates no missing source."""
    kind = "bind" if mount.source.startswith("/") else "volume"
    fields = [f"type={kind}", f"source={mount.source}", f"target={mount.target}"]
    fields += ["readonly"] if mount.is_readonly else []
    csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
    return line.getvalue()
