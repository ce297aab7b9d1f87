"""Keeps a footprint beside each record, and finds one for any record."""

from pathlib import Path

from orchestrator.deploy.fleet.launches import container_of, process_id
from orchestrator.deploy.records import (
    DeploymentRecord,
    DeploymentStore,
    Footprint,
    ProcessHandle,
    read_footprint,
    read_record,
)
from orchestrator.spec.plan.secrets import secrets_of
from orchestrator.spec.schema.cluster import Cluster

_ACCESS = ("hosts", "transport", "ssh", "agent_python", "work_dir", "slurm_job", "slurm_cluster")


def footprint_of(record: DeploymentRecord) -> Footprint:
    access = Cluster().model_copy(update={key: getattr(record.cluster, key) for key in _ACCESS})
    spread = {rank.name for w in record.plan.workers if len(w.ranks) > 1 for rank in w.ranks}
    placed = [
        ProcessHandle(
            p.name,
            p.host,
            process_id(record, p),
            container_of(record, p),
            p.name in spread,
            p.kind == "service",
        )
        for p in record.plan.processes
    ]
    secrets = list(secrets_of(record.plan))
    return Footprint(record.id, record.name, record.family, record.title, access, placed, secrets)


def save(store: DeploymentStore, record: DeploymentRecord) -> None:
    store.save(record, footprint_of(record))


def stored_footprint(path: Path) -> Footprint | None:
    if footprint := read_footprint(path):
        return footprint
    record = read_record(path)
    return footprint_of(record) if record else None
