"""Lists every place that assigns a setting, for each group, the router and each service.

The order is orch's defaults, each topology file, the cluster's env, and each override such as
--set. The last assignment wins.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

_SHARED_GPU_FRACTION = "0.4"  # the share of a GPU's memory for each of two workers on that GPU

_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Assignment:
    """One value given to a flag, variable, limit or config key, and where it was written.

    The value may still be an expression, and a later assignment may override it.
    """

    key: Key
    written: WrittenValue
    origin: Origin
    limit: str = ""  # the limit's name, if this flag or variable only carries a limit
    is_from_file: bool = False  # True if it stands in the engine's --config file


History = dict[Key, list[Assignment]]  # all the assignments of each setting, the winning one last


class Assignments:
    """Collects every value that orch's defaults, a topology and a cluster give to each setting.

    Values that are not allowed are listed in `problems`.
    """

    def __init__(self, topology: LayeredTopology, cluster: ClusterFile, frontend: Frontend) -> None:
        self.topology = topology
        self.cluster = cluster
        self.frontend = frontend
        self.engine = frontend.engine
        self.problems: list[Diagnostic] = []

    def histories(
        self, groups: Sequence[Group], model: Model, services: Mapping[str, Service]
    ) -> dict[str, History]:
        """Return, by role or service and then by setting, every value assigned to it, in order."""
        histories: dict[str, History] = {
            group.role: self._group_history(group, model) for group in groups
        }
        histories["router"] = self._router_history()
        for name, service in services.items():
            histories[name] = self._service_history(name, service)
        return histories

    def _group_history(self, group: Group, model: Model) -> History:
        assignments = list(self._defaults(group, model))
        assignments += self._users_assignments(lambda layer: self._group_layer(layer, group))
        assignments += self._from_engine_file(_last_written(assignments))
        return _history(self._retarget_limits(assignments))

    def _router_history(self) -> History:
        def read_layer(layer: Layer) -> Iterator[Assignment]:
            frontend = self.frontend
            return self._launch_block(
                layer.spec.router,
                layer.node,
                ("router",),
                frontend.flag_name,
                frontend.managed_flags,
            )

        return _history(self._users_assignments(read_layer))

    def _service_history(self, name: str, service: Service) -> History:
        managed = dict.fromkeys(service.managed_flags, f"services.{name}.port or its config")
        path = ("services", name)

        def read_layer(layer: Layer) -> Iterator[Assignment]:
            if block := layer.spec.services.get(name):
                yield from self._launch_block(block, layer.node, path, _without_dashes, managed)
                yield from self._config(block.config, layer.node, path, service.has_config_file, {})

        return _history(self._users_assignments(read_layer))

    def _defaults(self, group: Group, model: Model) -> Iterator[Assignment]:
        """Yield what orch itself sets for a group: for its layout, for packing and for metrics."""
        defaults = self.engine.defaults(group, model, self.cluster.spec)
        defaults |= self.frontend.rank_defaults(group, model)
        origin = Origin(f"orch, for {group.role} {group.parallel}")
        for key, value in defaults.items():
            yield Assignment(key, value, origin)
        fraction_flag = self.engine.memory_fraction_flag
        if fraction_flag and self.topology.spec.packing == "gpu" and group.role != "server":
            yield Assignment(fraction_flag, _SHARED_GPU_FRACTION, Origin("orch, for packing: gpu"))
        if self.topology.observe:
            for key, value in self.frontend.metrics_settings(group).items():
                yield Assignment(key, value, OBSERVE)

    def _users_assignments(
        self, read_layer: Callable[[Layer], Iterator[Assignment]]
    ) -> Iterator[Assignment]:
        """Yield the values set by each topology file, then the cluster's env, then each override.

        An override is an option such as --set. `read_layer` reads one file or override.
        """
        for layer in self.topology.files:
            yield from read_layer(layer)
        yield from _env(self.cluster.spec.env, self.cluster.node, ())
        for layer in self.topology.overrides:
            yield from read_layer(layer)

    def _from_engine_file(
        self, on_command_line: Mapping[Key, WrittenValue]
    ) -> Iterator[Assignment]:
        """Yield the flags in the engine's --config file that the command line leaves out."""
        file = self.topology.engine_files.get(str(on_command_line.get(Key("flag", CONFIG_FLAG))))
        if not (file and file.node):
            return
        for spelling, written in file.flags.items():
            key = Key("flag", self.engine.flag_name(spelling))
            is_left_out = on_command_line.get(key) is None or on_command_line[key] is False
            if is_left_out and written is not False:
                yield Assignment(key, written, file.node.origin(spelling), is_from_file=True)

    def _retarget_limits(self, assignments: list[Assignment]) -> Iterator[Assignment]:
        """Yield the assignments, with each key of `limits` aimed at the right flag or variable.

        The right one can depend on another of the assignments, such as the all-to-all backend.
        """
        last_written = _last_written(assignments)
        for assignment in assignments:
            if assignment.limit:
                key = self.engine.limits[assignment.limit].key_under(last_written)
                yield replace(assignment, key=key)
            else:
                yield assignment

    def _group_layer(self, layer: Layer, group: Group) -> Iterator[Assignment]:
        """Yield the settings that one topology file or override gives a role's workers.

        They come from its top level, then the role's section, then each conditional block under
        `cases` that applies.
        """
        yield from self._worker_block(layer.spec, layer.node, ())
        if role_block := getattr(layer.spec, group.role):
            yield from self._worker_block(role_block, layer.node, (group.role,))
        for index, case in enumerate(layer.spec.cases):
            # A case that does not apply is read all the same, so that its mistakes are reported.
            assignments = list(self._worker_block(case, layer.node, ("cases", index)))
            if self._holds(case.when, group, layer):
                yield from assignments

    def _modes_for(self, layer: Layer) -> set[str]:
        """Return the modes that satisfy a `when: {mode: ...}` in this topology file or override.

        That is the topology's `mode`, if it states one. Otherwise it is "serving" in the files that
        the topology extends. In its own file and overrides "throughput" counts too, because the
        user wrote those conditions for this topology.
        """
        if mode := self.topology.spec.mode:
            return {mode}
        is_own = layer.node.file == self.topology.node.file or layer in self.topology.overrides
        return {"serving", "throughput"} if is_own else {"serving"}

    def _holds(self, when: Condition, group: Group, layer: Layer) -> bool:
        """Return whether the condition of a `cases` block in a topology file is true for a role."""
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
        """Yield the dtypes, limits, flags, variables and config keys in one section of a topology.

        `block` is that section, such as `decode`, and is at `path` in the file's YAML `node`.
        """
        for name in ("combine_dtype", "dispatch_dtype"):
            origin = node.origin(*path, name)
            key = self.engine.typed_keys.get(name)
            if key and node.has(*path, name):
                yield Assignment(key, getattr(block, name), origin)
            elif getattr(block, name):
                self._add_error(
                    "unknown-key", f"does not apply to {self.engine.title}", "Remove it.", origin
                )
        for name, written in block.limits.items():
            origin = node.origin(*path, "limits", name)
            limit = name.replace("-", "_")
            if target := self.engine.limits.get(limit):
                yield Assignment(Key("limit", limit), written, origin)
                yield Assignment(target.key, written, origin, limit)
            else:
                remedy = suggest(name, self.engine.limits)
                self._add_error(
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
        """Yield the keys that a topology's `config` section sets in the program's config file.

        Record an error instead if the program has no such file. `managed` maps each key that only
        orch may set to what the user should change instead.
        """
        if config and not has_file:
            message = "applies only to a program for which orch writes a config file"
            origin = node.origin(*path, "config")
            self._add_error("unknown-key", message, "Write these settings under flags.", origin)
            return
        for name, written in config.items():
            origin = node.origin(*path, "config", name)
            if name in managed and written != ConfigValue(None):  # A null only omits the default.
                message = f"orch sets {name} itself, because it decides how many ranks start"
                self._add_error("managed-flag", message, f"Change {managed[name]} instead.", origin)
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
        """Yield the flags, by canonical name, and the variables in one section of a topology.

        `block` is that section, and is at `path` in the file's YAML `node`. `managed` maps each
        flag that only orch may set to what the user should change instead.
        """
        seen: dict[str, Origin] = {}
        for spelling, written in block.flags.items():
            name = flag_name(spelling)
            origin = node.origin(*path, "flags", spelling)
            if name in managed:
                message = f"orch sets --{name} itself, because other processes rely on it"
                self._add_error("managed-flag", message, f"Change {managed[name]} instead.", origin)
            elif name in seen:
                message = f"is the same flag as {seen[name]}"
                self._add_error("duplicate-key", message, "Keep one of them.", origin)
            else:
                seen[name] = origin
                yield Assignment(Key("flag", name), written, origin)
        yield from _env(block.env, node, path)

    def _add_error(self, code: str, message: str, remedy: str, origin: Origin) -> None:
        self.problems.append(Diagnostic("error", code, message, remedy, origin))


def _without_dashes(flag: str) -> str:
    return flag.removeprefix("--")


def _last_written(assignments: Iterable[Assignment]) -> dict[Key, WrittenValue]:
    return {assignment.key: assignment.written for assignment in assignments}


def _history(assignments: Iterable[Assignment]) -> History:
    """Group assigned values by the setting that they are for, keeping each setting's in order.

    The order of the settings becomes that of the flags in the launch command.
    """
    history: History = defaultdict(list)
    for assignment in assignments:
        if [earlier.origin for earlier in history[assignment.key]] == [OBSERVE]:
            # A flag stands where the user wrote it, whether or not `observe` would add it too.
            history[assignment.key] = history.pop(assignment.key)
        history[assignment.key].append(assignment)
    return dict(history)


def _env(env: Mapping[str, WrittenValue], node: YamlNode, path: _Path) -> Iterator[Assignment]:
    for name, written in env.items():
        yield Assignment(Key("env", name), written, node.origin(*path, "env", name))
