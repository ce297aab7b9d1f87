"""Turns a role into a group: its sizes become `parallel`, and its speculation `mtp`."""

from abc import ABC, abstractmethod
from typing import Any

from orchestrator.adapters.engines import Engine
from orchestrator.importers.engine_flags import PLACED_FLAGS, PLACED_VARIABLES, EngineFlags
from orchestrator.importers.source import inexpressible
from orchestrator.importers.srtctl.launch import Launch
from orchestrator.importers.srtctl.recipe import RoleName
from orchestrator.importers.srtctl.values import flag_value, typed, variables
from orchestrator.importers.values import Document, present
from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.schema.parallel import Parallel

_PLACED_FLAGS = (*PLACED_FLAGS, "data-parallel-hybrid-lb")


class Workers(ABC):
    """Each engine's subclass takes what it understands out of `settings`, and leaves the rest."""

    def __init__(self, launch: Launch, name: RoleName, engine: Engine) -> None:
        self.launch, self.name, self.engine = launch, name, engine
        self.role, self.given = launch.roles[name], launch.gpus_given(name)
        self.count = self.role.workers
        self.spellings: dict[str, str] = {}
        self.settings = self.read_settings()
        self.flags = EngineFlags(self.settings, self.at)
        self.parallel = self.take_parallel()
        self.mtp = self.take_mtp()

    def read_settings(self) -> Document:
        flags = {}
        # srtctl sorts them, so of two spellings of one flag the engine takes the later.
        last = {self.engine.flag_name(key): key for key in sorted(self.role.args)}
        for spelling, written in self.role.args.items():
            name, value = self.engine.flag_name(spelling), flag_value(written)
            if (winner := last[name]) != spelling:
                if value != flag_value(self.role.args[winner]):
                    message = f"{spelling} is given twice, the second time as {winner}"
                    self.launch.made.mended(
                        message, "That one is used, as in srtctl.", self.at(spelling)
                    )
                continue
            self.spellings[name] = spelling
            if isinstance(written, dict):
                message = f"srtctl would pass {spelling} in Python's notation, which is no JSON"
                self.launch.made.mended(message, "It is passed as JSON.", self.at(name))
            if value is not None and name not in _PLACED_FLAGS:
                flags[name] = value
        if self.role.extra_args:
            why = "srtctl passes them only to TensorRT-LLM. Write them under flags."
            origin = self.launch.at("roles", self.name, "extra_args")
            self.launch.made.left_out(f"{self.name}'s extra_args", why, origin)
        if (mode := flags.pop("disaggregation-mode", self.name)) not in (self.name, "null"):
            what = f"{self.name} workers with disaggregation-mode {mode}"
            raise inexpressible(what, "Remove that flag.", self.at("disaggregation-mode"))
        return flags

    @abstractmethod
    def take_parallel(self) -> Parallel: ...

    def take_mtp(self) -> int:
        return 0

    @property
    def gpus_held(self) -> int:
        """What srtctl's placement sets aside for each worker of the topology."""
        return max(self.parallel.gpus, self.given * self.role.workers // self.count)

    def engine_keys(self) -> Document:
        return present(flags=self.settings)

    def group(self) -> Document:
        launch, used = self.launch, self.parallel.gpus * self.count // self.role.workers
        if used > self.given:
            what = f"{self.name} workers of {used} GPUs, which are given {self.given}"
            launch.made.mended(f"srtctl could not start {what}", f"They get {used}.", self.at())
        elif used < self.given:
            message = f"each {self.name} worker is given {self.given} GPUs and uses {used}"
            how = f"It gets {used}. srtctl counts all {self.given} in its results for each GPU."
            launch.made.mended(message, how, self.at())
        sizes = {"workers": self.count, "parallel": self.parallel.written, "mtp": self.mtp}
        return sizes | present(env=self._env()) | self.engine_keys()

    def at(self, *name: str) -> Origin:
        return self.launch.at("roles", self.name, "args", *(self.spellings.get(n, n) for n in name))

    def add_kv_events(self, **defaults: Any) -> None:
        """Without an endpoint, each rank gets a port of its own."""
        if given := self.role.kv_events:
            own = typed(given) if isinstance(given, dict) else {}
            events = {"publisher": "zmq", "topic": "kv-events"} | defaults | own
            events.pop("endpoint", None)
            self.settings.setdefault("kv-events-config", events)

    def _env(self) -> Document:
        launch = self.launch
        stores = (s.worker_env for s in launch.recipe.services.values())
        env = variables(self.role.env | launch.recipe.environment | next(filter(None, stores), {}))
        if not self.engine.uses_mpi:  # srtctl formats the others' variables, which halves braces.
            env |= {k: v.replace("{{", "{").replace("}}", "}") for k, v in env.items() if "{{" in v}
        implied = {"PYTHONUNBUFFERED": "1"}
        if launch.uses_dynamo:
            implied["DYN_REQUEST_PLANE"] = launch.recipe.dynamo.request_plane
        return {k: v for k, v in env.items() if k not in PLACED_VARIABLES and implied.get(k) != v}
