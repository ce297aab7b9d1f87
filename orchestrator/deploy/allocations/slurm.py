"""The nodes of a running SLURM job as an allocation, and the queries that orch puts to SLURM."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property

from orchestrator.deploy.allocations.base import (
    NO_CLUSTER,
    Allocation,
    Channel,
    HostRequest,
    UnreachableError,
)
from orchestrator.deploy.allocations.local import open_local_channel
from orchestrator.spec.diagnostics import InputError, RunError
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.hostlist import expand_hosts

ANSWER_SECONDS = 120

# These variables describe the tasks of the user's own job or step. srun would apply them to ours.
_TASK_VARIABLES = re.compile(
    r"SLURM_(NTASKS|NPROCS|CPUS_PER|TRES_PER_TASK|GPUS_PER_TASK|GPUS$|MEM_PER|DISTRIBUTION|EXACT)"
    r"|SLURM_((CPU|MEM|GPU|TRES)_BIND|LABELIO|STD\w+MODE)|SRUN_(INPUT|OUTPUT|ERROR)"
)
# The final states are listed, because SLURM has many others and adds more in new releases.
_FINAL_STATES = (
    "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL",
    "DEADLINE", "OUT_OF_MEMORY", "REVOKED",
)  # fmt: skip
_SLURMCTLD_IS_DOWN = re.compile(
    "Unable to contact slurm controller|Socket timed out|Zero Bytes were|standby mode"
)


class SlurmctldDownError(RunError):
    """SLURM's controller daemon does not answer, as during its restart. Jobs keep running."""


class SlurmAllocation(Allocation):
    """The nodes of a running SLURM job. Each command runs as a step of that job.

    Releasing does nothing, because the job belongs to the script or the user that started it.
    """

    keeps_logs_on_shared_disk = True

    def request_hosts(self, request: HostRequest) -> Cluster:
        """Return the cluster with the job's nodes, and with the name of the job's SLURM cluster."""
        if not self.cluster.hosts:
            raise NO_CLUSTER
        self._require_job()
        changes = {"slurm_cluster": self.cluster.slurm_cluster or _this_slurm_cluster()}
        if "work_dir" not in self.cluster.model_fields_set:
            # A cancelled job loses its nodes at once, but logs in the shared home remain.
            changes["work_dir"] = str(request.home / "nodes")
        return self.cluster.model_copy(update=changes)

    def has_ended(self) -> bool:
        try:
            if self.is_at_another_site():
                return False
            facts = job_facts(self._require_job())
        except RunError:
            return False
        if has_finished(facts) or facts["JobState"] in ("COMPLETING", "STAGE_OUT"):
            return True
        # A requeued job keeps its number, but loses its steps and may get other nodes.
        was_requeued = facts.get("Restarts", "0") != "0"
        nodes = facts.get("NodeList", "").removeprefix("(null)")
        return was_requeued and not (nodes and set(expand_hosts(nodes)) >= set(self.cluster.hosts))

    def is_at_another_site(self) -> bool:
        return self._is_on_another_slurm_cluster

    def open(self, host: str, argv: Sequence[str]) -> Channel:
        job = self._require_job()
        if self.is_at_another_site():  # On this cluster, the number may be that of another job.
            name = f", {self.cluster.slurm_cluster}" if self.cluster.slurm_cluster else ""
            message = f"{host}: job {job} is on another SLURM cluster{name}"
            raise UnreachableError.of("unreachable", message, "Run this on that cluster.")
        command = [*self._srun(host, "orch-agent"), *argv]
        return open_local_channel(host, command, self._srun_env(host))

    def start_in_foreground(self, host: str, argv: Sequence[str], stdin: bytes) -> bool:
        """Run the supervisor as a job step, since SLURM's cgroups kill daemons with their step."""
        # The shell exits at once, so that srun is not a child that this process must wait for.
        detach = ["sh", "-c", 'exec 3<&0; "$@" <&3 >/dev/null 2>&1 &', "sh"]
        command = [*detach, *self._srun(host, "orch-server"), *argv]
        with tempfile.TemporaryFile() as input_file:
            input_file.write(stdin)
            input_file.seek(0)
            env = self._srun_env(host)
            subprocess.run(command, stdin=input_file, env=env, start_new_session=True, check=False)
        return True

    def network_name(self, host: str) -> str:
        return self._node_addresses.get(host, host)

    def _require_job(self) -> int:
        """Return the job's number, or raise InputError if the cluster names no job."""
        if not self.cluster.slurm_job:
            remedy = "Use `orch submit`, or run this inside sbatch or salloc."
            raise InputError.of("no-allocation", "there is no SLURM allocation here", remedy)
        return self.cluster.slurm_job

    @cached_property
    def _is_on_another_slurm_cluster(self) -> bool:
        # Several SLURM clusters may share a home, and so see each other's deployment records.
        if self.cluster.slurm_cluster:
            return _this_slurm_cluster() != self.cluster.slurm_cluster
        try:
            return not self._node_addresses.keys() >= set(self.cluster.hosts)
        except RunError as error:
            if "not found" in str(error):
                return True
            raise

    @cached_property
    def _node_addresses(self) -> dict[str, str]:
        hosts = ",".join(self.cluster.hosts)
        listing = ask_slurm(["scontrol", "--oneliner", "show", "node", hosts])
        return dict(re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", listing))

    def _srun(self, host: str, step_name: str) -> list[str]:
        return [
            "srun",
            f"--jobid={self._require_job()}",
            f"--job-name={step_name}",
            f"--nodelist={host}",
            "--nodes=1",
            "--ntasks=1",
            "--overlap",
            "--cpu-bind=none",
            "--mpi=none",
            "--export=ALL",
            "--quiet",
        ]

    def _srun_env(self, host: str) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not _TASK_VARIABLES.match(name)}
        if count := self._gpus_by_host.get(host):
            # Pyxis's own step inherits this variable. SLURM refuses a count per node instead, if
            # the nodes have different shares of the job's GPUs.
            env["SLURM_GPUS"] = str(count)
        return env

    @cached_property
    def _gpus_by_host(self) -> dict[str, int]:
        """Each node's number of GPUs, if the job asked for a total with --gpus, and else empty.

        In such a job, a step on one node would by default ask for the whole total.
        """
        listing = _show_job(self._require_job(), "--details")
        if not re.search(r" TresPerJob=\S*gpu", listing):
            return {}
        gpus_by_host: dict[str, int] = {}
        for nodes, gres in re.findall(r" Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", listing):
            counts = re.findall(r"(?:^|,)gpu:(?:[^:(,]+:)?(\d+)(?=[(,]|$)", gres)
            gpus_by_host |= dict.fromkeys(expand_hosts(nodes), sum(map(int, counts)))
        return gpus_by_host


def job_facts(job: int) -> Mapping[str, str]:
    """Return scontrol's fields for a job's state, exit code and nodes.

    The result is empty if slurmctld has forgotten the job.
    """
    listing = _show_job(job).partition(" UserId=")[2]
    fields = re.findall(r" (JobState|ExitCode|Reason|Restarts|NodeList)=(\S*)", listing)
    # The first match of each name wins, since the user's comment and command come later.
    return dict(reversed(fields))


def job_facts_from_accounting(job: int) -> Mapping[str, str]:
    """Return a finished job's state and exit code from sacct, or {} if sacct does not have them."""
    options = ["--allocations", "--noheader", "--parsable2", "--format=State,ExitCode"]
    try:
        listing = ask_slurm(["sacct", f"--jobs={job}", *options])
    except RunError:
        return {}
    match = re.search(r"^([A-Z_]+).*\|(\d+:\d+)$", listing, re.MULTILINE)
    return {"JobState": match[1], "ExitCode": match[2]} if match else {}


def has_finished(facts: Mapping[str, str]) -> bool:
    """Return whether the job with these facts is over. A job that SLURM has forgotten is over."""
    return not facts or facts["JobState"] in _FINAL_STATES


def ask_slurm(argv: list[str], stdin: str = "", more_env: Mapping[str, str] | None = None) -> str:
    """Run one of SLURM's commands and return its output, or raise RunError if it fails."""
    env = {**os.environ, **(more_env or {})}
    try:
        result = subprocess.run(
            argv,
            env=env,
            input=stdin,
            capture_output=True,
            errors="replace",
            timeout=ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _slurmctld_down(f"{argv[0]} gave no answer in {ANSWER_SECONDS} s") from None
    except OSError as error:
        remedy = "Run this on a machine that can submit SLURM jobs."
        raise RunError.of("slurm", f"cannot run {argv[0]}: {error}", remedy) from None
    if result.returncode:
        message = f"{argv[0]} failed: {(result.stderr or result.stdout).strip()}"
        if _SLURMCTLD_IS_DOWN.search(message):
            raise _slurmctld_down(message)
        raise RunError.of("slurm", message, "Check the slurm key in the cluster file.")
    return result.stdout


def _this_slurm_cluster() -> str:
    """Return the name and the controller's address of the SLURM cluster that this machine uses."""
    listing = ask_slurm(["scontrol", "show", "config"])
    config = dict(re.findall(r"^(\S+)\s+= (.*)", listing, re.MULTILINE))
    address = f"{config.get('SlurmctldHost[0]')}:{config.get('SlurmctldPort')}"
    return f"{config.get('ClusterName')} at {address}"


def _show_job(job: int, *options: str) -> str:
    """Return scontrol's line about a job, or "" if slurmctld does not know the job."""
    try:
        return ask_slurm(["scontrol", "--oneliner", *options, "show", "job", str(job)])
    except RunError as error:
        if "Invalid job id" in str(error):
            return ""
        raise


def _slurmctld_down(message: str) -> RunError:
    return SlurmctldDownError.of("slurm", message, "See `scontrol ping`, and try again.")
