"""Changes the workers of front ends that go on serving meanwhile."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence

from orchestrator.adapters.frontends.base import DRAIN_SECONDS
from orchestrator.deploy.fleet.launches import process_id
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.teardown import STOP_SECONDS
from orchestrator.deploy.telemetry.sources import Source, sources_of
from orchestrator.deploy.watching.probes import HEALTH_SECONDS, UNREADABLE, Probes
from orchestrator.deploy.watching.watcher import observe_all
from orchestrator.progress.events import Progress
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Process, Worker

ROUTING_SECONDS = 60
POLL_SECONDS = 0.25
# A front end drops a worker in the background, and may send it more requests for this long.
ROUTER_LAG_SECONDS, DISCOVERY_LAG_SECONDS = 1.25, 5
_HELD = ("running", "waiting", "unadmitted", "awaiting_kv", "sending", "in_flight")
_DRAINING = "waiting for the requests of workers that leave"


def enlist(live: LiveDeployment, router: Process) -> bool:
    """Register the plan's new workers with a running router. Return False if it must restart."""
    probes = live.probes
    if not (probes.frontend.can_change_workers(live.plan) and _route(probes, router, ())):
        return False
    step = f"adding workers to {router.name}"
    return _wait(live, step, ROUTING_SECONDS, lambda: not probes.check(router))


def withdraw(live: LiveDeployment, leaving: Collection[str]) -> None:
    """Tell the routers to send these ranks no more requests."""
    if not live.probes.frontend.discovers_workers:  # Otherwise a worker unregisters by itself.
        for router in live.plan.routers:
            _route(live.probes, router, leaving)


def drain(live: LiveDeployment, workers: Sequence[Worker]) -> None:
    """Send these withdrawn workers SIGTERM, and return once they have answered their requests.

    SGLang finishes its requests after SIGTERM, but vLLM aborts them, so the signal waits until
    the workers are idle. Under Dynamo it comes first, since it is what unregisters a worker.
    """
    servers = [server for worker in workers for server in worker.servers]
    ranks = {rank.name for worker in workers for rank in worker.ranks}
    sources = [source for source in sources_of(live) if source.role and source.name in ranks]
    deadline = time.monotonic() + DRAIN_SECONDS

    def wait_until(condition: Callable[[], bool]) -> bool:
        return _wait(live, _DRAINING, deadline - time.monotonic(), condition)

    def is_idle(worker: Worker) -> bool:
        held = _held_requests(worker, sources)
        if held is None and live.probes.engine.drains_on_sigterm:
            return True
        # Gauges may be missing or stale. A server with no connection has no request either.
        return held == 0 or not any(_has_clients(live, server) for server in worker.servers)

    def still_running() -> list[Worker]:
        seen = observe_all(live.record, live.fleet)
        return [w for w in workers if any(seen[s.name].state == "running" for s in w.servers)]

    if live.probes.frontend.discovers_workers:
        _ask_to_stop(live, servers)
        are_idle = _lasting(
            lambda: all(_held_requests(worker, sources) == 0 for worker in still_running()),
            DISCOVERY_LAG_SECONDS,
        )
        is_drained = wait_until(lambda: not still_running() or are_idle())
    else:
        is_drained = wait_until(_lasting(lambda: all(map(is_idle, workers)), ROUTER_LAG_SECONDS))
        if is_drained and live.probes.engine.drains_on_sigterm:
            _ask_to_stop(live, servers)
            is_drained = wait_until(lambda: not still_running())
    if not is_drained:
        names = ", ".join(worker.leader.name for worker in workers)
        message = f"{names} may still have had requests after {DRAIN_SECONDS} s, which were cut off"
        live.reporter.report([Diagnostic("warning", "not-drained", message)])


def _held_requests(worker: Worker, sources: Sequence[Source]) -> float | None:
    """Add up the requests in this worker's gauges. Return None if a server shows no such gauge."""
    counts: dict[str, list[float]] = {rank.name: [] for rank in worker.ranks}
    for source in (source for source in sources if source.name in counts):
        with contextlib.suppress(RunError):
            rows = source.read()["servers"]
            counts[source.name] += [row[key] for row in rows for key in _HELD if key in row]
    if not all(counts[server.name] for server in worker.servers):
        return None
    return sum(map(sum, counts.values()))


def _has_clients(live: LiveDeployment, server: Process) -> bool:
    node = live.fleet[server.host]
    return bool(node.call("open_connections", address=server.address, port=server.port))


def _ask_to_stop(live: LiveDeployment, servers: Sequence[Process]) -> None:
    for server in servers:
        place = {"address": server.address, "port": server.port}
        process = process_id(live.record, server)
        live.fleet[server.host].call("ask_to_stop", STOP_SECONDS, process=process, **place)


def _lasting(condition: Callable[[], bool], seconds: float) -> Callable[[], bool]:
    """Make a condition that is true once `condition` has been true at every call for so long."""
    since: float | None = None

    def has_lasted() -> bool:
        nonlocal since
        if not condition():
            since = None
            return False
        since = since or time.monotonic()
        return time.monotonic() - since >= seconds

    return has_lasted


def _route(probes: Probes, router: Process, leaving: Collection[str]) -> bool:
    """Gives whether the front end has accepted it all. No worker is added while any leave."""
    assert router.probe
    servers = [x for worker in probes.plan.workers for x in worker.servers if x.name not in leaving]
    try:
        calls = probes.frontend.routing_requests(
            probes.plan, probes.page(router, router.probe.path), servers
        )
        return all(
            probes.ask(router, path, HEALTH_SECONDS, body, verb).status in (200, 202)
            for verb, path, body in calls
            if not (leaving and body)
        )
    except UNREADABLE:
        return False


def _wait(live: LiveDeployment, step: str, seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    with live.reporter.steps() as show:
        while not (is_met := condition()) and time.monotonic() < deadline:
            show(Progress(step))
            time.sleep(POLL_SECONDS)
    return is_met
