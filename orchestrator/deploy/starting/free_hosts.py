"""Finds the hosts that are busy or unreachable, so that a deployment takes other hosts."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from orchestrator.deploy.allocations import UnreachableError
from orchestrator.deploy.controller import Controller
from orchestrator.deploy.doctor.checks import held_gpus
from orchestrator.deploy.doctor.survey import Survey, survey
from orchestrator.deploy.records import key_of
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.schema.cluster import Cluster

NAMED_HOSTS = 8  # A message names at most this many hosts.
MIN_BATCH = 4  # If the first hosts were not all free, at least this many more are asked at once.


def free_hosts_first(
    controller: Controller,
    cluster: ClusterFile,
    name: str,
    needed: int,
    *,
    hardware: bool,
    pinned: Collection[str],
    wanted: int = 0,
    keep_unreachable: bool = False,
) -> ClusterFile:
    """Return the cluster without its busy and unreachable hosts, if `needed` hosts remain.

    If too few remain, the busy and unreachable hosts are listed last, and preflight reports any
    that the plan uses. Hosts are asked only until `needed` or `wanted` free ones are found. The
    hosts that the topology has `pinned` always stay, and those of the deployment called `name` are
    never busy. With `hardware`, a host whose GPUs are in use is busy too. `orch doctor` sets
    `keep_unreachable`, in order to report such hosts.
    """
    hosts = cluster.spec.hosts
    if len(hosts) <= needed and not wanted:
        return cluster
    key = key_of(name, cluster.spec)
    footprints, _ = controller.store.footprints()
    own = [footprint for footprint in footprints if key in (footprint.key, footprint.family)]
    own_ids = {footprint.id for footprint in own}
    own_hosts = {host for footprint in own for host in footprint.hosts}
    unpinned = [host for host in hosts if host not in pinned]
    # The deployment's own hosts are asked first, since they may have become unreachable.
    unasked = sorted(unpinned, key=lambda host: host not in own_hosts)
    busy: dict[str, str] = {}
    unreachable: dict[str, str] = {}
    to_find = max(wanted, needed) - (len(hosts) - len(unpinned))
    batch = max(to_find, len(own_hosts.intersection(unpinned)))
    while unasked and batch > 0:
        surveys = _survey_hosts(controller, cluster.spec, unasked[:batch], hardware=hardware)
        del unasked[:batch]
        for host, answer in surveys.items():
            if isinstance(answer, UnreachableError) and not keep_unreachable:
                unreachable[host] = answer.diagnostics[0].message.removeprefix(f"{host}: ")
            elif isinstance(answer, Survey) and host not in own_hosts:
                why = _why_busy(answer, cluster.spec, own_ids)
                if why:
                    busy[host] = why
        free_count = len(unpinned) - len(unasked) - len(busy) - len(unreachable)
        batch = max(to_find - free_count, MIN_BATCH) if free_count < to_find else 0
    free = [host for host in hosts if host not in busy and host not in unreachable]
    is_enough = len(free) >= needed
    outcome = "these hosts were skipped" if is_enough else "too few hosts are free"
    for group in _group_by_reason(busy):
        controller.reporter.report([Diagnostic("note", "busy-hosts", f"{outcome}: {group}")])
    for group in _group_by_reason(unreachable):
        remedy = "`orch doctor` checks every host."
        warning = Diagnostic("warning", "unreachable-hosts", f"{outcome}: {group}", remedy)
        controller.reporter.report([warning])
    return cluster.on(free if is_enough else [*free, *busy, *unreachable])


def _survey_hosts(
    controller: Controller, cluster: Cluster, hosts: list[str], *, hardware: bool
) -> dict[str, Survey | RunError]:
    with controller.connect(cluster, hosts) as fleet:
        return fleet.attempt(lambda node: survey(node, cluster, hardware=hardware))


def _why_busy(answer: Survey, cluster: Cluster, own_ids: Collection[str]) -> str:
    """Return a phrase that says who else is using the surveyed host, or "" if nobody is."""
    for tenant in answer.tenants:
        if tenant.id not in own_ids:
            return f"held by {tenant}"
    gpus = [] if isinstance(answer.gpus, str) else answer.gpus[: cluster.gpus_per_node]
    return held_gpus(dict(enumerate(gpus)))


def _group_by_reason(reasons: Mapping[str, str]) -> Iterator[str]:
    """Yield "HOSTS (REASON)" once for each distinct reason, given each host's reason."""
    by_reason = defaultdict(list)
    for host, why in reasons.items():
        by_reason[why].append(host)
    for why, hosts in by_reason.items():
        more = f" and {len(hosts) - NAMED_HOSTS} more" if len(hosts) > NAMED_HOSTS else ""
        yield f"{', '.join(hosts[:NAMED_HOSTS])}{more} ({why})"
