"""What the compiler and the controller need from a front end. Nothing here does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from orchestrator.adapters.catalog import (
    Catalog,
    all_catalogs,
    catalog_versions,
    nearest_catalog,
)
from orchestrator.adapters.engines import Engine
from orchestrator.adapters.metrics import Signal
from orchestrator.adapters.wiring import PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Plan, Probe, Process, Worker
from orchestrator.spec.plan.rules import Rule
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.settings import WrittenValue
from orchestrator.spec.schema.topology import FrontendSpec
from orchestrator.spec.schema.values import version_key

CATALOGS = Path(__file__).with_name("catalogs")
DRAIN_SECONDS = 300  # A worker that leaves a serving deployment has this long to finish.

# The package that a process runs, and a command that only parses the process's flags with it.
Parser = tuple[str, tuple[str, ...]]


@dataclass(frozen=True)
class Peers:
    """The processes that are to be joined together. They are placed, and have no commands yet."""

    workers: Sequence[Worker]
    routers: Sequence[Process]
    cluster: Cluster


class Call(NamedTuple):
    """A request to a front end that runs."""

    method: str
    path: str
    body: dict[str, object] | None = None


class Frontend(ABC):
    name: ClassVar[str]  # its flags are listed in catalogs/NAME-VERSION.json
    engines: ClassVar[tuple[str, ...]]  # those that it can stand before
    # Flags that other processes rely on, each with the key that the user should change instead.
    managed_flags: ClassVar[Mapping[str, str]]
    managed_rank_flags: ClassVar[Mapping[str, str]] = {}
    own_rules: ClassVar[list[Rule]] = []
    spec_keys: ClassVar[tuple[str, ...]] = ("type",)  # those of `frontend` that it reads
    is_versioned_as_engine: ClassVar[bool] = False  # It is built from the engine's own source.
    # Its workers have no API of their own, and register when they are ready. Its first requests
    # may fail while it learns of them.
    discovers_workers: ClassVar[bool] = False
    # The simulator's module for it and its workers, if it brings mock workers of its own.
    simulator_module: ClassVar[str] = ""
    signals: ClassVar[tuple[Signal, ...]] = ()  # in its own metrics, or added to its workers'

    def __init__(self, spec: FrontendSpec, engine_name: str, engine: Engine) -> None:
        self.spec, self.engine_name, self.engine = spec, engine_name, engine

    @property
    def catalog(self) -> Catalog:
        newest = catalog_versions(CATALOGS, self.name)[-1]
        version = self.engine.version if self.is_versioned_as_engine else newest
        return nearest_catalog(CATALOGS, self.name, version)

    @property
    def catalogs(self) -> list[Catalog]:
        return all_catalogs(CATALOGS, self.name)

    @property
    def is_catalog_exact(self) -> bool:
        """A router's catalog is of the default engine's time. Other images may carry another."""
        versions = (self.engine.default_version, self.catalog.version)
        return version_key(self.engine.version) in map(version_key, versions)

    @property
    def starts_last(self) -> bool:
        """Whether it waits for its workers, and restarts with any of them."""
        return not self.discovers_workers

    def flag_name(self, written: str) -> str:
        return written.removeprefix("--").replace("_", "-")

    def is_needed(self, groups: Sequence[Group]) -> bool:
        """A lone server can take the requests itself, unless the topology asks for a front end."""
        return sum(group.workers for group in groups) > 1 or bool(self.spec.type)

    def supports_replicas(self, plan: Plan) -> bool:
        """Tells whether several copies of this front end can serve the plan's workers."""
        return True

    def services(self) -> list[str]:
        """The names of the services that it cannot do without."""
        return []

    def env_without_services(
        self, services: Sequence[str], env: dict[str, str], folder: str
    ) -> dict[str, str]:
        """Returns a process's env for a rehearsal that lacks these services. All share `folder`."""
        return env

    def setup(self, python: str) -> str:
        """A script to run before it and before each rank."""
        return ""

    @abstractmethod
    def ports(self, groups: Sequence[Group], first: Ports) -> list[PortBlock]:
        """The port named "http" is the deployment's endpoint."""

    @abstractmethod
    def wire(self, own: Process, peers: Peers) -> Wiring:
        """The front end's command, apart from the topology's flags."""

    def wire_in_own_image(self, wiring: Wiring) -> Wiring:
        """Returns the command for an image that was built for this front end alone."""
        return wiring

    @abstractmethod
    def probe(self, own: Process) -> Probe:
        """The request that shows whether it is ready and, if it can, which workers it routes to."""

    def metrics_url(self, process: Process) -> str | None:
        """Where a front end or a rank has its metrics, if it has any."""
        if process.kind == "frontend":
            port = process.ports.get("metrics")
            return f"http://{process.address}:{port}/metrics" if port else None
        return process.url + self.engine.metrics_path if "http" in process.ports else None

    def profiler_path(self, action: str) -> str | None:
        """The path at which a worker's profiler is told to "start" or "stop"."""
        return f"/{action}_profile"

    def missing_workers(self, plan: Plan, status: int, text: str) -> list[str]:
        """Names the workers that the answer to its routing probe lacks."""
        return []

    def lists_dead_workers(self, plan: Plan, text: str) -> bool:
        """A killed worker stays listed until its lease ends, and requests to it fail."""
        return False

    def can_change_workers(self, plan: Plan) -> bool:
        """Whether it can gain and lose workers while it runs."""
        return False

    def without_workers(self, plan: Plan, own: Process) -> Process:
        """Returns its process, less the list of workers that it is started with."""
        return own

    def routing_requests(self, plan: Plan, text: str, servers: Sequence[Process]) -> list[Call]:
        """These make it route to just those servers. `text` is the answer to its routing probe."""
        return []

    @abstractmethod
    def parser_command(self, process: Process) -> Parser: ...

    # The rest adapts the engine's ranks to this front end.

    def rank_defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        return {}

    def metrics_settings(self, group: Group) -> dict[Key, WrittenValue]:
        return self.engine.metrics_settings(group)

    def has_rank_flag(self, name: str) -> bool:
        """Whether a rank takes this flag for the front end's sake, though its engine does not."""
        return False

    def rank_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        return self.engine.worker_ports(group, rank, first)

    def wire_rank(self, wiring: Wiring, worker: Worker, rank: Process, peers: Peers) -> Wiring:
        """The engine's wiring of a rank, with whatever the rank needs to join this front end."""
        return wiring

    def rank_probe(self, worker: Worker, rank: Process) -> Probe:
        return self.engine.probe(worker, rank)

    def rank_parser_commands(self, process: Process) -> list[Parser]:
        return [self.engine.parser_command(process)]

    def requests_served(self, plan: Plan, metrics: str) -> float | None:
        """Reads a worker's count, if this front end would also answer without prefill."""
        return None
