"""Lists, for a group, the router or a service, all that assigns a setting. The last one wins."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from orchestrator.adapters.frontends import Frontend
from orchestrator.adapters.services import Service
from orchestrator.spec.diagnostics import Diagnostic, Origin, suggest
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import Layer, LayeredTopology
from orchestrator.spec.plan import Group, Key, Model
from orchestrator.spec.plan.settings import OBSERVE
from orchestrator.spec.schema.settings import (
    CONFIG_FLAG,
    ConfigValue,
    LaunchSettings,
    WorkerSettings,
    WrittenValue,
)
from orchestrator.spec.schema.topology import Condition
from orchestrator.spec.schema.values import version_key
from orchestrator.spec.yaml.node import YamlNode

SHARED_FRACTION = "0.4"  # of the memory, for each of two workers on one GPU

_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Assignment:
    key: Key
    written: WrittenValue
    origin: Origin
    limit: str = ""  # set when this flag or variable only carries a limit
    is_from_file: bool = False


History = dict[Key, list[Assignment]]


class Assignments:
    """The order is: the engine's defaults, each file, the cluster's env, each override."""

    def __init__(self, topology: LayeredTopology, cluster: ClusterFile, frontend: Frontend) -> None:
        self.topology, self.cluster = topology, cluster
        self.frontend, self.engine = frontend, frontend.engine
        self.problems: list[Diagnostic] = []

    def of_group(self, group: Group, model: Model) -> History:
        origin = Origin(f"orch, for {group.role} {group.parallel}")
        defaults = self.engine.defaults(group, model, self.cluster.spec)
        defaults |= self.frontend.rank_defaults(group, model)
        first = [Assignment(key, value, origin) for key, value in defaults.items()]
        shares_gpus = self.topology.spec.packing == "gpu" and group.role != "server"
        if shares_gpus and self.engine.memory_fraction_flag:
            of_packing = Origin("orch, for packing: gpu")
            first.append(Assignment(self.engine.memory_fraction_flag, SHARED_FRACTION, of_packing))
        if self.topology.observe:
            first += [
                Assignment(*each, OBSERVE) for each in self.frontend.metrics_settings(group).items()
            ]
        ordered = self._ordered(first, lambda layer: self._group_layer(layer, group))
        ordered += self._from_engine_file(_last_written(ordered))
        return _by_key(self._retargeted(ordered))

    def of_router(self) -> History:
        def router_layer(layer: Layer) -> Iterator[Assignment]:
            named, managed = self.frontend.flag_name, self.frontend.managed_flags
            return self._launch_block(layer.spec.router, layer.node, ("router",), named, managed)

        return _by_key(self._ordered([], router_layer))

    def of_service(self, name: str, service: Service) -> History:
        managed = dict.fromkeys(service.managed_flags, f"services.{name}.port or its config")

        def service_layer(layer: Layer) -> Iterator[Assignment]:
            if block := layer.spec.services.get(name):
                node, path = layer.node, ("services", name)
                yield from self._launch_block(block, node, path, _without_dashes, managed)
                yield from self._config(block.config, node, path, service.has_config_file, {})

        return _by_key(self._ordered([], service_layer))

    def _ordered(
        self, first: list[Assignment], read: Callable[[Layer], Iterator[Assignment]]
    ) -> list[Assignment]:
        return [
            *first,
            *(found for layer in self.topology.files for found in read(layer)),
            *_env(self.cluster.spec.env, self.cluster.node, ()),
            *(found for layer in self.topology.overrides for found in read(layer)),
        ]

    def _from_engine_file(self, given: Mapping[Key, WrittenValue]) -> Iterator[Assignment]:
        """The engine takes from its --config file whatever its command line leaves out."""
        file = self.topology.engine_files.get(str(given.get(Key("flag", CONFIG_FLAG))))
        if not (file and file.node):
            return
        for spelling, written in file.flags.items():
            key = Key("flag", self.engine.flag_name(spelling))
            is_left_out = given.get(key) is None or given[key] is False
            if is_left_out and written is not False:
                yield Assignment(key, written, file.node.origin(spelling), is_from_file=True)

    def _retargeted(self, ordered: list[Assignment]) -> Iterator[Assignment]:
        """Which flag or variable takes a limit may depend on the group's backend."""
        given = _last_written(ordered)
        for found in ordered:
            key = self.engine.limits[found.limit].key_under(given) if found.limit else found.key
            yield replace(found, key=key)

    def _group_layer(self, layer: Layer, group: Group) -> Iterator[Assignment]:
        """Within a file the specific beats the general: the top, the group, then the cases."""
        yield from self._worker_block(layer.spec, layer.node, ())
        if own := getattr(layer.spec, group.role):
            yield from self._worker_block(own, layer.node, (group.role,))
        for index, case in enumerate(layer.spec.cases):
            block = list(self._worker_block(case, layer.node, ("cases", index)))
            yield from block if self._holds(case.when, group, layer) else []

    def _modes_for(self, layer: Layer) -> set[str]:
        """Return the modes whose cases hold in this layer.

        If the topology states no mode, the files that it extends are in serving mode. Its own
        cases for throughput mode hold as well, because the user wrote those for this topology.
        """
        if mode := self.topology.spec.mode:
            return {mode}
        is_own = layer.node.file == self.topology.node.file or layer in self.topology.overrides
        return {"serving", "throughput"} if is_own else {"serving"}

    def _holds(self, when: Condition, group: Group, layer: Layer) -> bool:
        if bound := when.engine_version:
            is_older = version_key(self.engine.version) < version_key(bound.lstrip("<>= "))
            if is_older != bound.startswith("<"):
                return False
        return (
            (when.role is None or group.role in when.role)
            and (when.layout is None or group.layout in when.layout)
            and (when.gpu_arch is None or self.cluster.spec.gpu_arch in when.gpu_arch)
            and (when.mode is None or not self._modes_for(layer).isdisjoint(when.mode))
            and when.mtp in (None, group.mtp > 0)
        )

    def _worker_block(
        self, block: WorkerSettings, node: YamlNode, path: _Path
    ) -> Iterator[Assignment]:
        for name in ("combine_dtype", "dispatch_dtype"):
            origin, key = node.origin(*path, name), self.engine.typed_keys.get(name)
            if key and node.has(*path, name):
                yield Assignment(key, getattr(block, name), origin)
            elif getattr(block, name):
                self._refuse(
                    "unknown-key", f"means nothing to {self.engine.title}", "Remove it.", origin
                )
        for name, written in block.limits.items():
            origin, limit = node.origin(*path, "limits", name), name.replace("-", "_")
            if target := self.engine.limits.get(limit):
                yield Assignment(Key("limit", limit), written, origin)
                yield Assignment(target.key, written, origin, limit)
            else:
                remedy = suggest(name, self.engine.limits)
                self._refuse(
                    "unknown-limit", f"is not a known limit of {self.engine.title}", remedy, origin
                )
        engine = self.engine
        managed = {**engine.managed_flags, **self.frontend.managed_rank_flags}
        yield from self._launch_block(block, node, path, engine.flag_name, managed)
        yield from self._config(
            block.config, node, path, engine.has_config_file, engine.managed_config
        )

    def _config(
        self,
        config: Mapping[str, WrittenValue],
        node: YamlNode,
        path: _Path,
        has_file: bool,
        managed: Mapping[str, str],
    ) -> Iterator[Assignment]:
        if config and not has_file:
            message, origin = "is for a program with a config file", node.origin(*path, "config")
            self._refuse("unknown-key", message, "Write these under flags.", origin)
        for name, written in config.items() if has_file else ():
            origin = node.origin(*path, "config", name)
            if name in managed and written != ConfigValue(None):  # A null leaves a default unsaid.
                message = f"orch sets {name} itself, because it decides how many ranks start"
                self._refuse("managed-flag", message, f"Change {managed[name]} instead.", origin)
            else:
                yield Assignment(Key("config", name), written, origin)

    def _launch_block(
        self,
        block: LaunchSettings,
        node: YamlNode,
        path: _Path,
        flag_name: Callable[[str], str],
        managed: Mapping[str, str],
    ) -> Iterator[Assignment]:
        seen: dict[str, Origin] = {}
        for spelling, written in block.flags.items():
            name, origin = flag_name(spelling), node.origin(*path, "flags", spelling)
            if name in managed:
                message = f"orch sets --{name} itself, because other processes rely on it"
                self._refuse("managed-flag", message, f"Change {managed[name]} instead.", origin)
            elif name in seen:
                message = f"is the same flag as {seen[name]}"
                self._refuse("duplicate-key", message, "Keep one of them.", origin)
            else:
                seen[name] = origin
                yield Assignment(Key("flag", name), written, origin)
        yield from _env(block.env, node, path)

    def _refuse(self, code: str, message: str, remedy: str, origin: Origin) -> None:
        self.problems.append(Diagnostic("error", code, message, remedy, origin))


def _without_dashes(flag: str) -> str:
    return flag.removeprefix("--")


def _last_written(ordered: Iterable[Assignment]) -> dict[Key, WrittenValue]:
    return {found.key: found.written for found in ordered}


def _by_key(ordered: Iterable[Assignment]) -> History:
    history: History = defaultdict(list)
    for assignment in ordered:
        if [found.origin for found in history[assignment.key]] == [OBSERVE]:
            # A flag stands where the user wrote it, whether or not observing would add it.
            history[assignment.key] = history.pop(assignment.key)
        history[assignment.key].append(assignment)
    return dict(history)


def _env(env: Mapping[str, WrittenValue], node: YamlNode, path: _Path) -> Iterator[Assignment]:
    for name, written in env.items():
        yield Assignment(Key("env", name), written, node.origin(*path, "env", name))
