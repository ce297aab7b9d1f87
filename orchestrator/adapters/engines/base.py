"""`Engine` is what the compiler and the controller need from an engine. It does no I/O."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from orchestrator.adapters.catalog import (
    Catalog,
    Problem,
    all_catalogs,
    catalog_versions,
    nearest_catalog,
    normalize_words,
    read_int,
)
from orchestrator.adapters.engines.rules import with_shared_rules
from orchestrator.adapters.engines.settings import EffectiveSettings
from orchestrator.adapters.engines.sizer import Sizer
from orchestrator.adapters.metrics import Signal
from orchestrator.adapters.wiring import PortBlock, Wiring
from orchestrator.spec.diagnostics import Level, suggest
from orchestrator.spec.plan import Group, Key, Model, Probe, Process, Value, Worker
from orchestrator.spec.plan.rules import Draft, Rule
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.parallel import Parallel
from orchestrator.spec.schema.settings import WrittenValue
from orchestrator.spec.schema.values import UNKNOWN_VERSION


class CacheCap(NamedTuple):
    """A setting that fixes the size of a group's KV cache, whatever memory is free."""

    key: str  # as --set takes it, after the role
    value: int
    counts_tokens: bool  # If so, a narrower cache format holds no more tokens.


@dataclass(frozen=True)
class LimitTarget:
    """The engine takes a limit through this flag or variable."""

    key: Key
    counts_up: bool = False  # The flag takes the list 1, 2, ..., limit.
    # Where a setting has one of these values, the limit goes to another flag or variable.
    exceptions: Mapping[tuple[Key, str], Key] = field(default_factory=dict)

    def key_under(self, given: Mapping[Key, object]) -> Key:
        others = (
            other for (key, value), other in self.exceptions.items() if given.get(key) == value
        )
        return next(others, self.key)


class Disagreement(NamedTuple):
    level: Level  # It is an error if results would be filed under a wrong layout.
    what: str  # The message is the worker's name followed by this text.
    remedy: str


class ProfileRequest(NamedTuple):
    """This is how to have a worker write a trace of each GPU."""

    folder: str  # as the worker sees it
    body: Mapping[str, object]  # of the request that starts it
    counts_steps: bool  # It writes them by itself, after the steps that were asked for.
    is_reset_by_stop: bool  # It must be told to stop, even then.


class PromptTokens(NamedTuple):
    """This counts a decode worker's prompt tokens by where their KV cache came from."""

    transferred: float
    computed: float


class Engine(ABC):
    title: ClassVar[str]
    default_frontend: ClassVar[str]  # This names the front end that comes with the engine.
    folder: ClassVar[Path]  # The folder holds signatures.yaml and catalogs/TITLE-VERSION.json.
    default_version: ClassVar[str]
    own_rules: ClassVar[list[Rule]] = []
    sizer: ClassVar[type[Sizer] | None] = None  # Without one, no rule knows the model.
    # This maps the topology's typed keys, such as combine_dtype, to flags or variables.
    typed_keys: ClassVar[Mapping[str, Key]] = {}
    # Other processes rely on these flags. Each maps to the key that a user should change instead.
    managed_flags: ClassVar[Mapping[str, str]]
    # Recipes set these variables, which no version reads. Each maps to a remedy.
    unread_variables: ClassVar[Mapping[str, str]] = {}
    memory_fraction_flag: ClassVar[Key | None] = None  # It sets the share of a GPU that is used.
    api_key: ClassVar[Key | None] = None
    has_image_entrypoint: ClassVar[bool] = False  # An entrypoint would swallow the command.
    has_config_file: ClassVar[bool] = False  # It takes the topology's `config`.
    # The keys of `config` that orch sets, each with the key that a user should change instead.
    managed_config: ClassVar[Mapping[str, str]] = {}
    uses_mpi: ClassVar[bool] = False  # MPI starts a worker, with a rank for each GPU.
    is_mock: ClassVar[bool] = False  # It only pretends to run a model.
    default_parallel: ClassVar[Parallel | None] = None

    def __init__(self, version: str | None) -> None:
        self.version = version or self.default_version

    @property
    def known_versions(self) -> list[str]:
        return catalog_versions(self.folder / "catalogs", self.title.lower())

    @cached_property
    def catalog(self) -> Catalog:
        version = self.default_version if self.version == UNKNOWN_VERSION else self.version
        return nearest_catalog(self.folder / "catalogs", self.title.lower(), version)

    @cached_property
    def catalogs(self) -> list[Catalog]:
        """Returns those of every known version."""
        return all_catalogs(self.folder / "catalogs", self.title.lower())

    @property
    @abstractmethod
    def limits(self) -> Mapping[str, LimitTarget]: ...

    def flag_name(self, written: str) -> str:
        """Returns a flag's canonical spelling, so that all its spellings override each other."""
        name, dot, field = written.removeprefix("--").partition(".")
        name = name.replace("_", "-")
        if not any(name in known.spellings for known in self.catalogs):
            name = self.catalog.unabbreviated(name)
        return self.catalog.aliases.get(name, name) + dot + field

    def flag_words(self, name: str, words: tuple[str, ...]) -> tuple[str, ...]:
        """Respells a flag's value if the engine would refuse it and its meaning is clear."""
        return normalize_words(self.catalog.flags.get(name), words)

    def variable_problem(self, name: str) -> Problem | None:
        """Reports a variable that the catalog lacks, if it seems to be meant for this engine."""
        if not name.startswith(f"{self.title.upper()}_"):
            return None
        message = f"{self.title} {self.catalog.version} does not read {name}"
        return message, suggest(name, self.catalog.variables) or "Remove it."

    def rules(self) -> list[Rule]:
        return with_shared_rules(self.own_rules, self.effective)

    @abstractmethod
    def effective(self, draft: Draft, group: Group) -> EffectiveSettings: ...

    @abstractmethod
    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, WrittenValue]:
        """Returns the settings that follow from the layout, the model and the cluster."""

    def prefill_mtp(self, decode_mtp: int) -> int:
        """Returns the speculative steps of a prefill group that does not state its own."""
        return decode_mtp

    def served_name(self, group: Group) -> str | None:
        return group.text(Key("flag", "served-model-name"))

    def context_length(self, group: Group) -> int | None:
        length = read_int(group.text(self.limits["context_length"].key) or "")
        return length if length and length > 0 else None

    @abstractmethod
    def uses_gpus(self, group: Group) -> bool: ...

    @abstractmethod
    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        """Tells whether this setting buys speed by spoiling the text."""

    def is_inert(self, group: Group, key: Key) -> bool:
        """Tells whether the group's other settings leave a benchmark-only one with no effect."""
        return False

    def accuracy_mode_value(self, key: Key, value: Value) -> Value:
        """Returns what is left of a benchmark-only setting in accuracy mode."""
        return None

    @abstractmethod
    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]: ...

    @abstractmethod
    def wire_rank(self, worker: Worker, rank: Process, cluster: Cluster) -> Wiring: ...

    # This maps the log text that starts each phase of loading to the phase's name, in order.
    phases: ClassVar[Mapping[str, str]]
    health_path: ClassVar[str] = "/health"
    flush_path: ClassVar[str | None] = None  # A request to this path empties the prefix cache.
    drains_on_sigterm: ClassVar[bool] = False  # Its server finishes its requests before it exits.
    report_paths: ClassVar[tuple[str, ...]]  # A worker describes itself at these paths.
    capacity_pattern: ClassVar[str] = ""  # Its last match in a log is one DP rank's KV tokens.
    # If decode can answer without a KV transfer, `prompt_tokens` reads the answer from this path.
    transfer_path: ClassVar[str | None] = None
    # This is true if decode's usage may report the tokens that prefill sent it as cache hits.
    counts_transfer_as_cached: ClassVar[bool] = True

    metrics_path: ClassVar[str] = "/metrics"
    signals: ClassVar[tuple[Signal, ...]] = ()  # These are what orch reads at that path.
    metrics_advice: ClassVar[str] = ""  # This says how to turn them on, if `observe` does not.

    def metrics_settings(self, group: Group) -> dict[Key, WrittenValue]:
        """Returns the settings that turn its metrics on."""
        return {}

    def request_limit_for(self, group: Group, requests_per_rank: int) -> int:
        """Returns the `max_running_requests` with which each DP rank runs so many requests."""
        return requests_per_rank

    def cache_caps(self, group: Group) -> list[CacheCap]:
        """Returns the group's settings that fix the size of its KV cache."""
        return []

    def profile_request(self, group: Group, steps: int, new_folder: str) -> ProfileRequest | str:
        """Returns how to profile a worker, or else the setting that it must be started with.

        That is empty if orch cannot profile this engine.
        """
        return ""

    @abstractmethod
    def parser_command(self, process: Process) -> tuple[str, tuple[str, ...]]:
        """Returns the package that the process runs, and a command that only parses its flags."""

    def needed_modules(self, group: Group) -> dict[str, str]:
        """Maps each Python module that the group will import to the setting that needs it."""
        return {}

    def processes_on_a_node(self, group: Group) -> int:
        """Tells among how many processes a worker divides its GPUs on each node."""
        return 1

    def takes_requests(self, group: Group, rank: int) -> bool:
        """Tells whether a rank other than the leader has requests sent to it."""
        return False

    def probe(self, worker: Worker, rank: Process) -> Probe:
        """A rank with no port named "http" is as healthy as its leader."""
        asked = rank if "http" in rank.ports else worker.leader
        return Probe("health", asked.name, self.health_path)

    def read_report(self, answers: Mapping[str, str]) -> dict[str, Any]:
        """Merges the answers from `report_paths` into one map, which may have a "version" key."""
        return {key: value for text in answers.values() for key, value in json.loads(text).items()}

    def kv_tokens_in_report(self, report: Mapping[str, Any]) -> int | None:
        """Gives the KV tokens of one DP rank, if the report has them."""
        return None

    def kv_tokens_in_log(self, group: Group, log: str) -> int | None:
        found = re.findall(self.capacity_pattern, log) if self.capacity_pattern else []
        return int(found[-1].replace(",", "")) if found else None

    @abstractmethod
    def disagreements(self, group: Group, report: Mapping[str, Any]) -> Iterable[Disagreement]: ...

    def bootstrap_fields(self, prefill: Process) -> dict[str, object]:
        """Returns the fields that join one request to this prefill with the same one to a decode.

        They are empty if only a router can join the two.
        """
        return {}

    def chat_fields(self, worker: Process) -> dict[str, int]:
        """Returns the fields that a chat request needs, or the worker would ignore max_tokens."""
        return {}

    def prompt_tokens(self, text: str) -> PromptTokens | None:
        """Reads the totals so far from the text at `transfer_path`, or None if it has none."""
        return None


def as_settings(
    flags: Mapping[str, WrittenValue], env: Mapping[str, WrittenValue]
) -> dict[Key, WrittenValue]:
    """Merges flags and variables into one map, and leaves out those that have no value."""
    settings = {Key("flag", name): value for name, value in flags.items()}
    settings |= {Key("env", name): value for name, value in env.items()}
    return {key: value for key, value in settings.items() if value is not None}


def network_env(cluster: Cluster) -> dict[str, str | None]:
    devices = ",".join(cluster.rdma_devices)
    return {
        "GLOO_SOCKET_IFNAME": cluster.interface,
        "NCCL_SOCKET_IFNAME": cluster.interface,
        # Without the "=", NCCL takes each name as a prefix, and mlx5_1 matches mlx5_10.
        "NCCL_IB_HCA": f"={devices}" if devices else None,
    }
