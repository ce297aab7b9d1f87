"""Allocations: the hosts that a deployment runs on, and the way to run commands on them.

The cluster file's `transport` key picks the kind of allocation. To add a kind:

1. Subclass `Allocation`, from `base.py`, in a new module of this folder.
2. Register the class in `ALLOCATIONS` below.
3. Add its name to `TransportName` in `spec/schema/cluster.py`, with any keys that it needs.

Code that starts, watches or stops servers never asks which kind it has. Only the cluster file's
loader knows SLURM by name, because `orch plan` must find an enclosing job's hosts too.
"""

import pkgutil

from orchestrator.deploy.allocations.base import Allocation, Channel, HostRequest, UnreachableError
from orchestrator.spec.schema.cluster import Cluster

__all__ = ["Allocation", "Channel", "HostRequest", "UnreachableError", "allocation_of"]

# Each class is imported on first use, because client libraries are slow: Fabric takes 0.25 s.
ALLOCATIONS = {
    "ssh": "orchestrator.deploy.allocations.ssh:SshAllocation",
    "slurm": "orchestrator.deploy.allocations.slurm:SlurmAllocation",
    "local": "orchestrator.deploy.allocations.local:LocalAllocation",
}


def allocation_of(cluster: Cluster) -> Allocation:
    """Return the allocation that the cluster's keys describe, without contacting anything."""
    kind: type[Allocation] = pkgutil.resolve_name(ALLOCATIONS[cluster.transport])
    return kind(cluster)
