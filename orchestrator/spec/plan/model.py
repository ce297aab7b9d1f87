"""A plan: every process of a deployment, exactly as it will run."""

import graphlib
import itertools
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.plan.fit import Fit
from orchestrator.spec.plan.settings import Key, Setting, config_in, show_value
from orchestrator.spec.schema.parallel import Parallel, Sizes
from orchestrator.spec.schema.sweep import Eval, Sweep
from orchestrator.spec.schema.topology import FrontendSpec, Labels
from orchestrator.spec.schema.values import Layout, Mode, Role
from orchestrator.spec.secrets.marks import EnvSetting

ProcessRole = Literal["prefill", "decode", "server", "router", "service"]
ProcessKind = Literal["rank", "frontend", "service"]


@dataclass(frozen=True)
class Model:
    name: str  # as the topology has it
    path: str  # what the engine loads: a folder as it sees it, or a hub name
    host_folder: str | None  # that folder outside any container


@dataclass(frozen=True)
class Group:
    """The identical workers of one role."""

    role: Role
    workers: int
    layout: Layout
    gpus: int  # per worker
    nodes: int  # per worker
    mtp: int
    settings: tuple[Setting, ...] = ()
    is_complete: bool = True  # whether every setting could be computed
    # The sizes of DP attention and expert parallelism, if flags make them other than the layout's.
    changed_sizes: tuple[int, int] | None = None
    mixed: Sizes | None = None  # set if no name such as DEP8 has its sizes
    fit: Fit | None = None  # None if the model is not known
    # If its settings limit the running requests: the number as it is set, and a DP rank's share.
    request_limit: int | None = None
    requests_per_rank: int | None = None

    @property
    def shape(self) -> Sizes:
        return self.mixed or Sizes.of(self.layout, self.gpus)

    @property
    def sizes(self) -> tuple[int, int]:
        """The sizes of DP attention and of expert parallelism that it runs with."""
        return self.changed_sizes or (self.shape.dp, self.shape.ep)

    @property
    def label(self) -> str:
        """Its layout as results show it."""
        return self.parallel + (
            " run as DP{} EP{}".format(*self.sizes) if self.changed_sizes else ""
        )

    @property
    def parallel(self) -> str:
        return str(Parallel(self.layout, self.gpus, self.mixed))

    @property
    def dp_attention(self) -> bool:
        return self.layout in ("DEP", "DTP")

    @property
    def expert_parallel(self) -> bool:
        return self.layout in ("DEP", "TEP")

    @cached_property
    def active(self) -> dict[Key, Setting]:
        """The settings that have a value."""
        return {setting.key: setting for setting in self.settings if setting.value is not None}

    @cached_property
    def config(self) -> dict[str, Any]:
        """What its settings put in the engine's config file."""
        return config_in(self.settings)

    def text(self, key: Key) -> str | None:
        return show_value(self.active[key].value) if key in self.active else None


@dataclass(frozen=True)
class Probe:
    """The request that shows whether a process is ready.

    A health probe passes on HTTP 200. A routing probe passes if its answer lists every worker. A
    TCP probe passes if the port takes a connection.
    """

    kind: Literal["health", "routing", "tcp"]
    asks: str  # the name of the process that answers it
    path: str
    or_text: str = ""  # An answer that holds this passes, whatever its status.


@dataclass(frozen=True)
class Process:
    """One command on one host: a rank of a worker, a front end or a service."""

    name: str
    role: ProcessRole
    worker: int
    rank: int
    host: str
    address: str
    gpus: tuple[int, ...]
    ports: dict[str, int]
    env: dict[str, str] = field(default_factory=dict)
    argv: tuple[str, ...] = ()
    image: str | None = None
    skips_entrypoint: bool = False  # of its image
    kind: ProcessKind = "rank"
    probe: Probe | None = None  # None only until it has been wired
    # It starts once these processes are ready, and restarts when one of them does.
    after: tuple[str, ...] = ()
    # Its container gets these from its node: variables by name, and (source, target, is_readonly).
    node_variables: tuple[str, ...] = ()
    node_mounts: tuple[tuple[str, str, bool], ...] = ()
    files: dict[str, str] = field(default_factory=dict)  # The text is written for it, by path.
    # These are made for it, and removed with the last process that has them.
    folders: tuple[str, ...] = ()
    setup: str = ""  # This script runs before it, in its container.
    wrapped: int = 0  # So many words of `argv`, such as numactl's, precede its own program.
    takes_requests: bool = False  # beside its worker's leader, which always does
    # MPI runs `argv` once for each GPU on these hosts. Each has a process, and the leader's starts
    # the ranks of all.
    spans: tuple[str, ...] = ()
    # Its engine's package starts MPI when it is imported, which fails in a step that has none.
    imports_mpi: bool = False
    secret_variables: tuple[str, ...] = ()  # the names in `env` whose values no command may show

    @property
    def url(self) -> str:
        return f"http://{self.address}:{self.port}"

    @property
    def port(self) -> int:
        return self.ports.get("http") or next(iter(self.ports.values()))

    @property
    def owner(self) -> str:
        """The role or the service whose settings it has."""
        return self.name if self.kind == "service" else self.role

    @property
    def command(self) -> tuple[str, ...]:
        return self.argv[self.wrapped :]

    @property
    def mpi_ranks(self) -> int:
        return len(self.spans) * len(self.gpus)

    @property
    def follows_mpi_leader(self) -> bool:
        return bool(self.spans and self.rank)

    def folder_in(self, work_dir: str) -> str:
        """No other live process has its address and port, so none has this folder."""
        return f"{work_dir.rstrip('/')}/orch-{self.address}-{self.port}"


@dataclass(frozen=True)
class Worker:
    """One copy of the model, with a process on each node that it spans."""

    group: Group
    ranks: tuple[Process, ...]

    @property
    def leader(self) -> Process:
        return self.ranks[0]

    @cached_property
    def gpu_places(self) -> set[tuple[str, int]]:
        """The host and the number of each of its GPUs."""
        return {(rank.host, gpu) for rank in self.ranks for gpu in rank.gpus}

    @property
    def servers(self) -> list[Process]:
        """The ranks that a front end sends requests to."""
        return [rank for rank in self.ranks if rank.takes_requests or not rank.rank]


@dataclass(frozen=True)
class Plan:
    name: str
    engine: str
    engine_version: str
    mode: Mode
    model: Model
    served_as: str  # the name that requests ask for
    api_key: str | None
    container: str
    image: str | None  # the topology's. A role may have its own, which its processes name
    groups: tuple[Group, ...]
    router_settings: tuple[Setting, ...]
    processes: tuple[Process, ...]
    sweep: Sweep
    eval: Eval
    labels: Labels
    sized_for: int | None  # the concurrency that a launch line was derived from, if one was
    context_length: int | None  # the shortest that any worker was given
    benchmark_only: tuple[str, ...]  # settings in force that make the text meaningless
    uses_gpus: bool
    startup_timeout: float
    diagnostics: tuple[Diagnostic, ...] = ()
    hang_timeout: float = 600
    frontend: str = ""  # the name of its adapter, even if a lone server needs no front end
    # The cluster's keys that shape a container. It is None in the plans of an earlier release.
    container_options: dict[str, str] | None = None
    frontend_spec: FrontendSpec = field(default_factory=FrontendSpec)
    service_settings: dict[str, tuple[Setting, ...]] = field(default_factory=dict)  # by name
    is_mock: bool = False  # Its engine only pretends to run a model.
    observe: bool | None = None  # With None it is observed, and no metrics were turned on for that.
    from_env: tuple[EnvSetting, ...] = ()  # what `!env` gave. It is empty once the plan is masked
    fingerprints: dict[str, str] = field(default_factory=dict)  # These tell masked values apart.
    worker_variables: tuple[str, ...] = ()  # the names under its services' `worker_env`

    @cached_property
    def by_name(self) -> dict[str, Process]:
        return {process.name: process for process in self.processes}

    @cached_property
    def waves(self) -> list[list[Process]]:
        """The processes in starting order. Those of a wave depend only on earlier waves."""
        graph = graphlib.TopologicalSorter({p.name: p.after for p in self.processes})
        graph.prepare()
        waves = []
        while ready := set(graph.get_ready()):
            waves.append([process for process in self.processes if process.name in ready])
            graph.done(*ready)
        return waves

    @cached_property
    def on_host(self) -> dict[str, list[Process]]:
        found: dict[str, list[Process]] = {}
        for process in self.processes:
            found.setdefault(process.host, []).append(process)
        return found

    @cached_property
    def workers(self) -> list[Worker]:
        groups: dict[str, Group] = {group.role: group for group in self.groups}
        ranks = itertools.groupby(self.ranks, lambda process: (process.role, process.worker))
        return [Worker(groups[role], tuple(found)) for (role, _), found in ranks]

    @cached_property
    def shared_gpus(self) -> int:
        """How many GPUs hold both a prefill and a decode worker."""
        places = [place for worker in self.workers for place in worker.gpu_places]
        return len(places) - len(set(places))

    def worker_of(self, rank: Process) -> Worker:
        return self._workers_by_number[rank.role, rank.worker]

    @cached_property
    def _workers_by_number(self) -> dict[tuple[str, int], Worker]:
        return {(worker.group.role, worker.leader.worker): worker for worker in self.workers}

    @property
    def settings(self) -> dict[str, tuple[Setting, ...]]:
        """By role, or by a service's name."""
        found: dict[str, tuple[Setting, ...]] = {g.role: g.settings for g in self.groups}
        return (
            found
            | ({"router": self.router_settings} if self.router else {})
            | self.service_settings
        )

    @property
    def images(self) -> dict[str, str | None]:
        """By role, or by a service's name."""
        return {process.owner: process.image for process in self.processes}

    @property
    def hosts(self) -> list[str]:
        return list(self.on_host)

    @property
    def router(self) -> Process | None:
        return next(iter(self.routers), None)

    @cached_property
    def routers(self) -> list[Process]:
        return [process for process in self.processes if process.kind == "frontend"]

    @property
    def entries(self) -> list[Process]:
        """All that take a client's requests."""
        return self.routers or [server for worker in self.workers for server in worker.servers]

    @property
    def listed(self) -> tuple[Process, ...]:
        """The processes as users see them, with one for each MPI launch."""
        return tuple(process for process in self.processes if not process.follows_mpi_leader)

    @property
    def ranks(self) -> list[Process]:
        return [process for process in self.processes if process.kind == "rank"]

    @property
    def entry(self) -> Process:
        """Where requests go. A lone aggregated server has no router."""
        return self.router or self.processes[0]

    @property
    def url(self) -> str:
        return self.entry.url

    def without_service_addresses(self, text: str) -> str:
        """Replace each service's address and port in the text with "{address}" and "{port}"."""
        for pattern, placeholder in self._service_addresses:
            text = pattern.sub(placeholder, text)
        return text

    @cached_property
    def _service_addresses(self) -> list[tuple[re.Pattern[str], str]]:
        services = [process for process in self.processes if process.kind == "service"]
        placeholders = {service.address: "{address}" for service in services}
        placeholders |= {str(service.port): "{port}" for service in services}
        return [
            (re.compile(rf"(?<![\w.-]){re.escape(word)}(?![\w.-])"), placeholder)
            for word, placeholder in placeholders.items()
        ]
