"""What --sim needs before it starts: hosts, if there is no cluster, and known faults."""

import functools
import os
import zlib
from dataclasses import replace
from pathlib import Path

from orchestrator.node.simulator.faults import FAULTS, Behaviour
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.overrides import parse_override
from orchestrator.spec.loading.suite import Suite
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.cluster import Ports

MAX_LOOPBACK_HOSTS = 250


def with_loopback_hosts(cluster: ClusterFile, name: str, count: int, home: Path) -> ClusterFile:
    """Takes a block of 127/8 for this user and deployment, so rehearsals can run side by side."""
    if count > MAX_LOOPBACK_HOSTS:
        message = f"--sim puts at most {MAX_LOOPBACK_HOSTS} hosts on one machine"
        raise InputError.of("input-too-large", message, "Use fewer workers, or name a cluster.")
    block = zlib.crc32(os.fsencode(f"{os.getuid()} {home} {name}"))
    prefix = f"127.{block % 250 + 2}.{block >> 8 & 255}"
    changes = {
        "hosts": [f"{prefix}.{number + 1}" for number in range(count)],
        "transport": "local",
        "work_dir": str(home / "nodes"),
        # A server on 0.0.0.0 takes its port on every loopback address, and 8000 is popular.
        "ports": Ports(
            worker=18000, bootstrap=18998, router=30800, router_metrics=29800, service=23800
        ),
    }
    return replace(cluster, spec=cluster.spec.model_copy(update=changes))


def without_pinned_hosts(topology: LayeredTopology) -> LayeredTopology:
    """The hosts that a topology names are not among those on this machine."""
    spec = topology.spec
    roles = (r for r in ("prefill", "decode", "server", "router") if getattr(spec, r))
    changes = [f"{role}.hosts=[]" for role in roles if getattr(spec, role).hosts]
    changes += [f"services.{name}.host=null" for name, s in spec.services.items() if s and s.host]
    return functools.reduce(LayeredTopology.with_override, map(parse_override, changes), topology)


def suite_without_pinned_hosts(suite: Suite) -> Suite:
    return replace(
        suite,
        entries=[replace(x, topology=without_pinned_hosts(x.topology)) for x in suite.entries],
    )


def check_faults(plan: Plan) -> None:
    for process in plan.ranks:
        try:
            Behaviour.from_env(process.env)
        except ValueError as error:
            remedy = f"The faults are: {', '.join(FAULTS)}."
            raise InputError.of("bad-value", f"{process.role}: {error}", remedy) from None
