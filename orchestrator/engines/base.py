"""What the compiler and the controller need from an engine. Nothing here does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from orchestrator.config.cluster import Cluster, Ports
from orchestrator.diagnostics import Level
from orchestrator.engines.catalog import Catalog
from orchestrator.plan import Group, Key, Model, Process, Value, Worker
from orchestrator.plan.rules import Rule

Flags = dict[str, Value]


@dataclass(frozen=True)
class LimitTarget:
    """The flag or variable through which the engine takes a limit."""

    key: Key
    counts_up: bool = False  # it takes the list 1, 2, ..., limit


@dataclass(frozen=True)
class PortBlock:
    """Ports that the engine derives from one number, so that they are free or taken together."""

    first_choice: int
    offsets: Mapping[str, int]


@dataclass(frozen=True)
class Wiring:
    """The part of a command that depends on where the process was placed."""

    program: tuple[str, ...]
    flags: Flags
    env: dict[str, str] = field(default_factory=dict)
    trailing: tuple[str, ...] = ()  # words that are not one flag with one value


class Disagreement(NamedTuple):
    level: Level  # an error if results would be filed under a wrong layout
    what: str  # follows the worker's name
    remedy: str


class Engine(ABC):
    default_version: ClassVar[str]
    # Where the topology's typed keys, such as combine_dtype, go.
    typed_keys: ClassVar[Mapping[str, Key]]
    # Flags that other processes rely on, each with the key that the user should change instead.
    managed_flags: ClassVar[Mapping[str, str]]
    managed_router_flags: ClassVar[Mapping[str, str]]
    # Log text that marks the start of each phase of loading, in order.
    phases: ClassVar[Mapping[str, str]]
    signatures: ClassVar[Path]  # log lines that explain its failures: see signatures.py
    api_key: ClassVar[Key]
    flush_path: ClassVar[str]  # empties a worker's prefix cache
    info_path: ClassVar[str]  # what a worker says of itself, with its "version"
    health_path: ClassVar[str]
    router_workers_path: ClassVar[str]

    def __init__(self, version: str | None) -> None:
        self.version = version or self.default_version

    @property
    @abstractmethod
    def limits(self) -> Mapping[str, LimitTarget]: ...

    @property
    @abstractmethod
    def catalog(self) -> Catalog: ...

    @abstractmethod
    def flag_name(self, written: str) -> str:
        """The one spelling of a worker's flag, so that all its spellings override each other."""

    @abstractmethod
    def flag_words(self, name: str, words: tuple[str, ...]) -> tuple[str, ...]:
        """A flag's value, respelt if the engine would refuse it and its meaning is clear."""

    @abstractmethod
    def rules(self) -> list[Rule]: ...

    @abstractmethod
    def uses_gpus(self, group: Group) -> bool: ...

    @abstractmethod
    def parse_only(self, process: Process) -> tuple[str, tuple[str, ...]]:
        """The package that the process runs, and a command that only parses its flags with it."""

    @abstractmethod
    def served_name(self, group: Group) -> str | None: ...

    @abstractmethod
    def context_length(self, group: Group) -> int | None: ...

    @abstractmethod
    def prefill_mtp(self, decode_mtp: int) -> int:
        """The speculative steps of a prefill group that does not state its own."""

    @abstractmethod
    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, Value]:
        """What follows from the layout, the model and the cluster. Recipes build on this."""

    @abstractmethod
    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        """Whether this setting buys speed by spoiling the text."""

    @abstractmethod
    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]: ...

    @abstractmethod
    def router_ports(self, first: Ports) -> list[PortBlock]: ...

    @abstractmethod
    def wire_rank(self, worker: Worker, rank: Process, python: str) -> Wiring: ...

    @abstractmethod
    def wire_router(self, router: Process, workers: Sequence[Worker], python: str) -> Wiring: ...

    @abstractmethod
    def healthy_at_router(self, listing: Any) -> set[str]:
        """The URLs of the healthy workers in the router's answer to `router_workers_path`."""

    @abstractmethod
    def disagreements(self, group: Group, report: Mapping[str, Any]) -> Iterable[Disagreement]:
        """Compares the group's settings with a worker's answer to `info_path`."""
