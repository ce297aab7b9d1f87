"""SLURM: steps of an allocation, and the commands that ask about jobs."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property

from orchestrator.deploy.allocations.base import Transport, UnreachableError
from orchestrator.deploy.allocations.local import LocalChannel, local_channel
from orchestrator.spec.diagnostics import InputError, RunError
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.hostlist import expand_hosts

ANSWER_SECONDS = 120

# These describe the tasks of the user's own job or step, and srun would apply them to ours.
_TASK_VARIABLES = re.compile(
    r"SLURM_(NTASKS|NPROCS|CPUS_PER|TRES_PER_TASK|GPUS_PER_TASK|GPUS$|MEM_PER|DISTRIBUTION|EXACT)"
    r"|SLURM_((CPU|MEM|GPU|TRES)_BIND|LABELIO|STD\w+MODE)|SRUN_(INPUT|OUTPUT|ERROR)"
)
# SLURM has many more states, and adds others, in which a job runs or will run.
_FINAL_STATES = (
    "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL",
    "DEADLINE", "OUT_OF_MEMORY", "REVOKED",
)  # fmt: skip
_NO_CONTROLLER = re.compile(
    "Unable to contact slurm controller|Socket timed out|Zero Bytes were|standby mode"
)


class ControllerAwayError(RunError):
    """slurmctld does not answer, as during a restart. Jobs go on without it."""


class SlurmTransport(Transport):
    kills_leftovers = True  # with cgroup tracking, as most sites have

    def __init__(self, cluster: Cluster) -> None:
        if not cluster.slurm_job:
            remedy = "Use `orch submit`, or run this inside sbatch or salloc."
            raise InputError.of("no-allocation", "there is no SLURM allocation here", remedy)
        self._job, self._hosts = cluster.slurm_job, cluster.hosts
        self._slurm_cluster = cluster.slurm_cluster

    def open(self, host: str, argv: Sequence[str]) -> LocalChannel:
        if self.is_elsewhere:  # its number may be that of another job here
            theirs = f", {self._slurm_cluster}" if self._slurm_cluster else ""
            message = f"{host}: job {self._job} is on another SLURM cluster{theirs}"
            raise UnreachableError.of("unreachable", message, "Run this on that cluster.")
        return local_channel(host, [*self._srun(host, "orch-agent"), *argv], self._env(host))

    def hold(self, host: str, argv: Sequence[str], stdin: bytes) -> None:
        with tempfile.TemporaryFile() as given:
            given.write(stdin)
            given.seek(0)
            # The shell exits at once, so that srun is nobody's child to wait for.
            detached = ["sh", "-c", 'exec 3<&0; "$@" <&3 >/dev/null 2>&1 &', "sh"]
            command = [*detached, *self._srun(host, "orch-server"), *argv]
            env = self._env(host)
            subprocess.run(command, stdin=given, env=env, start_new_session=True, check=False)

    def network_name(self, host: str) -> str:
        return self._node_addresses.get(host, host)

    def has_ended(self) -> bool:
        try:
            if self.is_elsewhere:
                return False
            facts = job_facts(self._job)
        except RunError:
            return False
        # A job that is requeued keeps its number, but loses its steps and may get other nodes.
        nodes = facts.get("NodeList", "").removeprefix("(null)")
        has_moved = facts.get("Restarts", "0") != "0" and not (
            nodes and set(expand_hosts(nodes)).issuperset(self._hosts)
        )
        return has_finished(facts) or has_moved or facts["JobState"] in ("COMPLETING", "STAGE_OUT")

    @cached_property
    def is_elsewhere(self) -> bool:
        """Several clusters may share a home, and each knows only its own jobs."""
        if self._slurm_cluster:
            return this_cluster() != self._slurm_cluster
        try:
            return not self._node_addresses.keys() >= set(self._hosts)
        except RunError as error:
            if "not found" in str(error):
                return True
            raise

    @cached_property
    def _node_addresses(self) -> dict[str, str]:
        listing = ask_slurm(["scontrol", "--oneliner", "show", "node", ",".join(self._hosts)])
        return dict(re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", listing))

    def _srun(self, host: str, name: str) -> list[str]:
        return [
            *("srun", f"--jobid={self._job}", f"--job-name={name}", f"--nodelist={host}"),
            *("--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none", "--mpi=none"),
            *("--export=ALL", "--quiet"),
        ]

    def _env(self, host: str) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not _TASK_VARIABLES.match(name)}
        if count := self._gpus_on.get(host):
            # Pyxis's own step inherits this. A count per node is refused where shares differ.
            env["SLURM_GPUS"] = str(count)
        return env

    @cached_property
    def _gpus_on(self) -> dict[str, int]:
        """Each node's share of a job's --gpus. By default a step of one node asks for them all."""
        listing = _show_job(self._job, "--details")
        if not re.search(r" TresPerJob=\S*gpu", listing):
            return {}
        return {
            host: sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:(,]+:)?(\d+)(?=[(,]|$)", gres)))
            for nodes, gres in re.findall(r" Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", listing)
            for host in expand_hosts(nodes)
        }


def this_cluster() -> str:
    """The name of the SLURM cluster that commands here reach, with its controller's address."""
    config = dict(re.findall(r"^(\S+)\s+= (.*)", ask_slurm(["scontrol", "show", "config"]), re.M))
    keys = ("ClusterName", "SlurmctldHost[0]", "SlurmctldPort")
    return "{} at {}:{}".format(*map(config.get, keys))


def job_facts(job: int) -> Mapping[str, str]:
    """The job's state, exit code and nodes, or nothing if SLURM has forgotten it."""
    listing = _show_job(job).partition(" UserId=")[2]
    # The first of each is SLURM's own, since a comment and the command come later.
    return dict(re.findall(r" (JobState|ExitCode|Reason|Restarts|NodeList)=(\S*)", listing)[::-1])


def accounted_facts(job: int) -> Mapping[str, str]:
    """How a job ended that slurmctld has forgotten, if the site keeps accounts."""
    options = ["--allocations", "--noheader", "--parsable2", "--format=State,ExitCode"]
    try:
        listing = ask_slurm(["sacct", f"--jobs={job}", *options])
    except RunError:
        return {}
    found = re.search(r"^([A-Z_]+).*\|(\d+:\d+)$", listing, re.MULTILINE)
    return {"JobState": found[1], "ExitCode": found[2]} if found else {}


def has_finished(facts: Mapping[str, str]) -> bool:
    return not facts or facts["JobState"] in _FINAL_STATES


def _show_job(job: int, *options: str) -> str:
    try:
        return ask_slurm(["scontrol", "--oneliner", *options, "show", "job", str(job)])
    except RunError as error:
        if "Invalid job id" in str(error):
            return ""
        raise


def ask_slurm(argv: list[str], stdin: str = "", more_env: Mapping[str, str] | None = None) -> str:
    env = {**os.environ, **(more_env or {})}
    try:
        done = subprocess.run(
            argv,
            env=env,
            input=stdin,
            capture_output=True,
            errors="replace",
            timeout=ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _away(f"{argv[0]} gave no answer in {ANSWER_SECONDS} s") from None
    except OSError as error:
        remedy = "Run this on a machine that can submit SLURM jobs."
        raise RunError.of("slurm", f"cannot run {argv[0]}: {error}", remedy) from None
    if done.returncode:
        message = f"{argv[0]} failed: {(done.stderr or done.stdout).strip()}"
        if _NO_CONTROLLER.search(message):
            raise _away(message)
        raise RunError.of("slurm", message, "Check slurm in the cluster file.")
    return done.stdout


def _away(message: str) -> RunError:
    return ControllerAwayError.of("slurm", message, "See `scontrol ping`, and try again.")
