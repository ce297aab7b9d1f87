"""The programs that a process needs beside its engine: its wrapper, MPI, or a service's own."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.adapters.services import service_kind
from orchestrator.deploy.doctor.findings import Check, CheckStatus
from orchestrator.deploy.fleet.launches import runtime_of
from orchestrator.deploy.fleet.simulated import is_skipped
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.plan import Process

_LOOK_UP = ("sh", "-c", 'command -v "$0" || { echo not found; exit 127; }')
_FIND_PLUGIN = ("sh", "-c", 'srun --mpi=list 2>&1 | grep -w "$0" || { echo not found; exit 1; }')


@dataclass(frozen=True)
class Program:
    name: str
    user: str  # This is what needs it.
    trial: tuple[str, ...]  # This command fails without it.
    remedy: str
    if_missing: CheckStatus = "failed"
    is_on_node: bool = False  # It is not looked for in the process's container.

    def judged(self, status: int, output: str) -> Check:
        if not status:
            return Check("programs", "ok", f"has {self.name}")
        why = output.rpartition("\n")[2][-200:]
        return Check(
            "programs", self.if_missing, f"{self.user} needs {self.name}: {why}", self.remedy
        )


def needed_programs(record: DeploymentRecord, process: Process) -> Iterator[Program]:
    if process.kind == "service":
        yield from _of_service(record, process)
    if process.wrapped and not record.simulated:
        name, remedy = process.argv[0], "Use an image that has it, or change wrapper."
        yield Program(name, process.role, (*_LOOK_UP, name), remedy)
    if not process.spans:
        return
    if not runtime_of(record, process).mpi_by_srun:
        remedy = "Install Open MPI where the worker runs. Debian's package is openmpi-bin."
        yield Program("mpirun", process.role, (*_LOOK_UP, "mpirun"), remedy)
    else:
        plugin, remedy = (
            record.cluster.mpi,
            "Set mpi in the cluster file to one that `srun --mpi=list` shows.",
        )
        trial = (*_FIND_PLUGIN, plugin)
        yield Program(f"SLURM's {plugin} plugin", process.role, trial, remedy, is_on_node=True)


def _of_service(record: DeploymentRecord, process: Process) -> Iterator[Program]:
    kind, name = service_kind(process.name), process.command[0]
    if not kind.is_infrastructure:
        if not record.simulated:
            yield Program(name, f"the service {process.name}", (*_LOOK_UP, name), kind.how_to_get)
        return
    trial = (name, "--version")  # Its image may have no shell.
    if record.simulated and is_skipped(process, record.cluster):
        remedy = f"The rehearsal goes on with a stand-in. {kind.how_to_get}"
        yield Program(name, "a real launch", trial, remedy, "warning")
    else:
        yield Program(name, record.plan.frontend, trial, kind.how_to_get)
