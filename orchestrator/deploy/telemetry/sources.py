"""The places that are sampled: each process's metrics, and each node's GPUs and RDMA devices."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from orchestrator.adapters.engines import ENGINES
from orchestrator.adapters.engines.settings import GPU_MASKS
from orchestrator.adapters.frontends import FRONTENDS, frontend_of
from orchestrator.adapters.metrics import MetricsReader
from orchestrator.deploy.fleet.http import HttpError, from_here
from orchestrator.deploy.live import LiveDeployment
from orchestrator.results.store.series import Row, Table
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.plan import Group, Process, Worker

SCRAPE_SECONDS = 10
POWER_SECONDS = 1  # InferenceX's method allows no gap of over 3 s.
COUNTER_SECONDS = 10
_ROLES = ("prefill", "decode", "server", "router")

Reading = dict[Table, list[Row]]

# A page says by its names whose it is, and Dynamo's has both its own and its engine's.
READER = MetricsReader(
    [
        *(signal for engine in ENGINES.values() for signal in engine.signals),
        *(signal for frontend in FRONTENDS.values() for signal in frontend.signals),
    ]
)


class Source(NamedTuple):
    name: str
    read: Callable[[], Reading]  # It may raise anything.
    role: str = ""  # of the process whose metrics these are
    every: float | None = None  # Without these seconds, the sampler chooses them.


def sources_of(live: LiveDeployment) -> list[Source]:
    plan, frontend = live.plan, frontend_of(live.plan)

    def metrics(process: Process, url: str) -> Source:
        asked: dict[str, Any] = {"url": url, "seconds": SCRAPE_SECONDS, "pattern": READER.pattern}
        page = functools.partial(live.fleet[process.host].call, "scrape", **asked)
        is_follower = bool(process.rank) and not process.takes_requests
        return _of_metrics(process.name, process.role, page, is_follower=is_follower)

    # On a worker's later nodes, only DP ranks have anything that its first node lacks.
    ranks = (r for w in plan.workers for r in (w.ranks if w.group.sizes[0] > 1 else w.servers))
    found = [metrics(p, url) for p in (*ranks, *plan.routers) if (url := frontend.metrics_url(p))]
    if not plan.uses_gpus:
        return found
    if not live.record.simulated:
        hosts = dict.fromkeys(rank.host for rank in plan.ranks)
        return [*found, *(source for host in hosts for source in _of_node(live, host))]
    return [
        *found,
        *(_of_stand_in(live, each) for each in plan.workers if not frontend.simulator_module),
    ]


def foreign_sources(given: Sequence[str]) -> list[Source]:
    """Each is ROLE=URL, for a process that this machine can reach."""
    sources: list[Source] = []
    for text in given:
        found = re.fullmatch(
            rf"({'|'.join(_ROLES)})=(https?://)?([\w.:\[\]-]+)(/\S*)?", text.strip()
        )
        if not found:
            remedy = f"Write it like decode=http://node02:8000. The roles are {', '.join(_ROLES)}."
            raise InputError.of(
                "bad-value", f'"{text}" is not ROLE=URL', remedy, Origin("--metrics")
            )
        role, scheme, place, path = found.groups("")
        url = f"{scheme or 'http://'}{place}{'/metrics' if path in ('', '/', '/v1') else path}"
        name = f"{role}-{sum(source.role == role for source in sources)}"
        source = _of_metrics(name, role, functools.partial(_page_at, url))
        sources.append(source._replace(name=f"{role} at {place}"))
    if "server" in (roles := {source.role for source in sources}) and roles & {"prefill", "decode"}:
        message, remedy = (
            "server is the role of an aggregated worker",
            "Give prefill and decode, or server.",
        )
        raise InputError.of("bad-value", message, remedy, Origin("--metrics"))
    return sources


def _page_at(url: str) -> str:
    if (reply := from_here(url, SCRAPE_SECONDS, None, None)).status != 200:
        raise HttpError(f"HTTP {reply.status}")
    return reply.text


def _of_metrics(
    name: str, role: str, page: Callable[[], str], *, is_follower: bool = False
) -> Source:
    def read() -> Reading:
        ranks = READER.read(page()).items()
        rows = [
            {"process": name, "role": role, "rank": rank} | columns
            for rank, columns in ranks
            if rank or not is_follower
        ]
        return {"servers": rows}

    return Source(name, read, role)


def _of_node(live: LiveDeployment, host: str) -> tuple[Source, Source]:
    """Counters ask a device's firmware, which must not hold up the readings of power."""
    plan, devices = live.plan, live.record.cluster.rdma_devices
    ranks = [process for process in plan.on_host[host] if process.kind == "rank"]
    owners = {str(n): p for p in ranks for n in _gpus_of(p, plan.worker_of(p).group)}

    def read(method: str, **arguments: Any) -> Reading:
        found = live.fleet[host].call(method, **arguments)
        gpus, nics = found["gpus"].items(), found.get("nics", {}).items()
        return {
            "gpus": [_of_gpu(owners[n], n) | gpu for n, gpu in gpus if gpu and n in owners],
            "nics": [{"host": host, "device": name} | nic for name, nic in nics if nic],
        }

    counters = functools.partial(read, "counters", rdma_devices=devices)
    return (
        Source(host, functools.partial(read, "sensors"), every=POWER_SECONDS),
        Source(host, counters, every=COUNTER_SECONDS),
    )


def _gpus_of(rank: Process, group: Group) -> Sequence[object]:
    """A topology may choose other GPUs than orch has placed it on."""
    mask = next(filter(None, map(group.text, GPU_MASKS)), None)
    return mask.split(",")[: len(rank.gpus)] if mask else rank.gpus


def _of_stand_in(live: LiveDeployment, worker: Worker) -> Source:
    """A simulated worker invents one GPU and one NIC, which stand for all of its own."""

    def read() -> Reading:
        found = json.loads(live.probes.page(worker.leader, "/simulated/sensors"))
        return {
            "gpus": [_of_gpu(p, str(n)) | found["gpu"] for p in worker.ranks for n in p.gpus],
            "nics": [{"host": worker.leader.host, "device": worker.leader.name} | found["nic"]],
        }

    return Source(worker.leader.host, read, every=POWER_SECONDS)


def _of_gpu(rank: Process, number: str) -> Row:
    return {"process": rank.name, "role": rank.role, "host": rank.host, "gpu": number}
