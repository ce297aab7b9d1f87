"""What runs in a rehearsal, in the place of each planned process."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from orchestrator.adapters.frontends import frontend_of
from orchestrator.adapters.services import service_kind
from orchestrator.node.simulator.words import model_files
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.schema.cluster import Cluster

# The env is the engine's, so its PYTHONPATH must not redirect the simulator's interpreter.
OWN_PYTHON = (sys.executable, "-E", "-P")
_SIMULATOR = (*OWN_PYTHON, "-m", "orchestrator.node.simulator")


def rehearsed(plan: Plan, cluster: Cluster, process: Process) -> Process:
    """It has no wrapper, which may come with the engine or need a GPU's node."""
    command, module = process.command, frontend_of(plan).simulator_module
    process = replace(process, wrapped=0)
    if process.kind == "service":
        if service_kind(process.name).is_infrastructure and not is_absent(process, cluster):
            return replace(process, argv=command)
        return replace(process, argv=(*_SIMULATOR, "service", process.address, str(process.port)))
    if module:  # Its front end reads the model from the path that a worker names.
        folder = f"{plan.entry.folder_in(cluster.work_dir)}-model"
        files = {f"{folder}/{name}": text for name, text in model_files().items()}
        process = replace(process, folders=(*process.folders, folder), files=process.files | files)
        absent = [p.name for p in plan.processes if p.kind == "service" and is_absent(p, cluster)]
        process = replace(
            process, env=frontend_of(plan).env_without_services(absent, process.env, folder)
        )
        return replace(process, argv=(*_SIMULATOR, module, folder, *command))
    if process.kind == "frontend" and command[1] == "-m":  # orch depends on that package
        return replace(process, argv=(*_SIMULATOR, "router", *command[2:]))
    if process.kind == "frontend" and command[1] == "-c":
        return replace(process, argv=(*OWN_PYTHON, *command[1:]))
    return replace(process, argv=(*_SIMULATOR, plan.engine, *command))


def is_absent(service: Process, cluster: Cluster) -> bool:
    """On this machine a rehearsal does without etcd and NATS. A cluster's must have them."""
    is_here = cluster.transport == "local" and not (service.image or "").startswith("/")
    is_infrastructure = service_kind(service.name).is_infrastructure
    return is_here and is_infrastructure and not shutil.which(service.command[0])


def readiness_check(plan: Plan, cluster: Cluster) -> tuple[str, ...]:
    """Returns a command that fails on a node that could not rehearse the plan."""
    if module := frontend_of(plan).simulator_module:
        return (*_SIMULATOR, module, "", cluster.python)
    return (*OWN_PYTHON, "-c", "import orchestrator")


def with_interpreter_mounted(cluster: Cluster) -> Cluster:
    folders = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[3])}
    # A system's own /usr would hide the image's, which must then have this Python itself.
    own = [f"{folder}:ro" for folder in sorted(folders - {"/", "/usr"})]
    return cluster.model_copy(update={"mounts": [*cluster.mounts, *own]})
