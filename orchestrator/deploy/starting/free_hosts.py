"""Finds the hosts that are busy or unreachable, so that a deployment takes others."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from orchestrator.deploy.allocations import UnreachableError
from orchestrator.deploy.doctor.checks import held_gpus
from orchestrator.deploy.doctor.survey import Survey, survey
from orchestrator.deploy.live import Controller
from orchestrator.deploy.records import key_of
from orchestrator.deploy.selection import readable_footprints
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.schema.cluster import Cluster

NAMED_HOSTS = 8
LEAST_WAVE = 4  # of hosts that are asked at once, after the first choice had a busy one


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

    If too few remain, those hosts come last, and preflight reports any that a plan uses.
    It asks hosts only until it has found as many as are `needed` or `wanted`, and it never
    leaves out a pinned one. The doctor sets `keep_unreachable`, since it is to report them.
    """
    hosts = cluster.spec.hosts
    if len(hosts) <= needed and not wanted:
        return cluster
    key = key_of(name, cluster.spec)
    footprints, _ = readable_footprints(controller)
    ours = [footprint for footprint in footprints if key in (footprint.key, footprint.family)]
    our_ids = {footprint.id for footprint in ours}
    our_hosts = {host for footprint in ours for host in footprint.hosts}
    unpinned = [host for host in hosts if host not in pinned]
    # Our own hosts go first. They are never busy, but they may have become unreachable.
    unasked = sorted(unpinned, key=lambda host: host not in our_hosts)
    busy: dict[str, str] = {}
    unreachable: dict[str, str] = {}
    enough = max(wanted, needed) - (len(hosts) - len(unpinned))
    count = max(enough, len(our_hosts.intersection(unpinned)))
    while unasked and count > 0:
        surveys = _surveys(controller, cluster.spec, unasked[:count], hardware=hardware)
        del unasked[:count]
        for host, answer in surveys.items():
            if isinstance(answer, UnreachableError) and not keep_unreachable:
                unreachable[host] = answer.diagnostics[0].message.removeprefix(f"{host}: ")
            elif isinstance(answer, Survey) and host not in our_hosts:
                why = _why_busy(answer, cluster.spec, our_ids)
                if why:
                    busy[host] = why
        lacking = enough - (len(unpinned) - len(unasked) - len(busy) - len(unreachable))
        count = max(lacking, LEAST_WAVE) if lacking > 0 else 0
    free = [host for host in hosts if host not in busy and host not in unreachable]
    is_enough = len(free) >= needed
    outcome = "passed over" if is_enough else "too few hosts are free"
    for group in _grouped(busy):
        controller.reporter.report([Diagnostic("note", "busy-hosts", f"{outcome}: {group}")])
    for group in _grouped(unreachable):
        remedy = "`orch doctor` checks every host."
        warning = Diagnostic("warning", "unreachable-hosts", f"{outcome}: {group}", remedy)
        controller.reporter.report([warning])
    return cluster.on(free if is_enough else [*free, *busy, *unreachable])


def _surveys(
    controller: Controller, site: Cluster, hosts: list[str], *, hardware: bool
) -> dict[str, Survey | RunError]:
    with controller.connect(site, hosts) as fleet:
        return fleet.attempt(lambda node: survey(node, site, hardware=hardware))


def _why_busy(answer: Survey, site: Cluster, our_ids: Collection[str]) -> str:
    """Say who else is using this host, or return "" if nobody is."""
    gpus = [] if isinstance(answer.gpus, str) else answer.gpus[: site.gpus_per_node]
    holders = (f"held by {tenant}" for tenant in answer.tenants if tenant.id not in our_ids)
    return next(holders, "") or held_gpus(dict(enumerate(gpus)))


def _grouped(reasons: Mapping[str, str]) -> Iterator[str]:
    """Yield "HOSTS (REASON)" once for each distinct reason."""
    by_reason = defaultdict(list)
    for host, why in reasons.items():
        by_reason[why].append(host)
    for why, hosts in by_reason.items():
        more = f" and {len(hosts) - NAMED_HOSTS} more" if len(hosts) > NAMED_HOSTS else ""
        yield f"{', '.join(hosts[:NAMED_HOSTS])}{more} ({why})"
