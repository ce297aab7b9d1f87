"""Loads a topology as layers: its recipes, the file itself, then each command-line override."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.spec.assets import TOPOLOGIES
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, nearest, suggest
from orchestrator.spec.loading.checkpoint import (
    MODEL_CONFIG,
    Checkpoint,
    inline_model_config,
    without_stale_configs,
)
from orchestrator.spec.loading.files import FileCache
from orchestrator.spec.schema.settings import (
    CONFIG_FLAG,
    LaunchSettings,
    WorkerSettings,
    WrittenValue,
)
from orchestrator.spec.schema.topology import Topology
from orchestrator.spec.schema.validation import Fault, find_faults, validate
from orchestrator.spec.schema.values import ROLES
from orchestrator.spec.secrets.marks import EnvSetting
from orchestrator.spec.yaml.node import YamlNode, nest_under
from orchestrator.spec.yaml.reader import nest_dotted_keys, read_file

MAX_FILES = 32


@dataclass(frozen=True)
class Layer:
    spec: Topology
    node: YamlNode


@dataclass(frozen=True)
class LayeredTopology:
    """`spec` and `node` are all layers merged.

    Launch settings are read layer by layer instead, because a later file's general setting beats
    an earlier file's setting for one role.
    """

    spec: Topology
    node: YamlNode
    files: tuple[Layer, ...]
    overrides: tuple[Layer, ...]
    problems: tuple[Diagnostic, ...]  # settings that were left out, for the compiler to report
    engine_files: Mapping[str, "EngineFile"]
    checkpoint: Checkpoint | None = None
    is_guessed: bool = False  # One of the problems is a size, and another stands in for it.
    # It is up already, from a release that turned no metrics on. They are not worth a model load.
    predates_observing: bool = False
    # A deployment's stored topology has no `!env` left in it, so its plan says what `!env` gave.
    from_env: tuple[EnvSetting, ...] = ()

    @property
    def observe(self) -> bool | None:
        is_open = self.predates_observing and "observe" not in self.spec.model_fields_set
        return None if is_open else self.spec.observe

    def with_override(self, override: YamlNode) -> "LayeredTopology":
        overrides = [*(layer.node for layer in self.overrides), override]
        changed = merge_layers([layer.node for layer in self.files], overrides, self.spec.name)
        return replace(
            changed,
            checkpoint=self.checkpoint,
            from_env=self.from_env,
            problems=(*self.problems, *changed.problems),
            is_guessed=self.is_guessed or changed.is_guessed,
        )


def load_topology(name_or_path: str, overrides: Sequence[YamlNode] = ()) -> LayeredTopology:
    path = find_topology_file(name_or_path, files := FileCache())
    changes = [inline_model_config(node, Path(), files) for node in overrides]
    return merge_layers(read_with_parents(path, files), changes, path.stem)


def find_topology_file(name_or_path: str, files: FileCache) -> Path:
    """`name_or_path` may also be the folder of a run."""
    in_run = os.path.join(name_or_path, "topology.yaml")
    if files.has(Path(name_or_path, "suite.json")):
        remedy = "Name the suite's own file, or the folder of one entry."
        raise InputError.of("no-such-topology", f"{name_or_path} holds a suite's results", remedy)
    return _find(in_run if files.has(Path(in_run)) else name_or_path, Path(), None, files)


def merge_layers(
    read: Sequence[YamlNode], overrides: Sequence[YamlNode], name: str
) -> LayeredTopology:
    layers, problems, is_guessed = _validated(list(map(_with_frontend_map, (*read, *overrides))))
    files, changes = layers[: len(read)], layers[len(read) :]

    # A topology is named after its own file, never after one that it extends.
    own, nodes = read[-1], without_stale_configs([layer.node for layer in layers], len(read))
    nodes.insert(len(read) - 1, YamlNode({"name": YamlNode(name[:100], own.file)}, own.file))
    merged = YamlNode(functools.reduce(YamlNode.overlay, nodes).value, own.file, own.line)
    spec = validate(Topology, merged)
    for key in ("name", "model"):
        if not getattr(spec, key):
            remedy = f'Add "{key}", or extend a recipe that has it.'
            missing = Diagnostic("error", "missing-key", "is missing", remedy, merged.origin(key))
            raise InputError(*problems, missing)
    engine_files = read_engine_files(layer.spec for layer in layers)
    stated = Checkpoint(spec.stated_config, MODEL_CONFIG) if spec.stated_config else None
    return LayeredTopology(
        spec,
        merged,
        tuple(files),
        tuple(changes),
        tuple(problems),
        engine_files,
        stated,
        is_guessed,
    )


def shipped_topologies() -> list[str]:
    return sorted(path.stem for path in TOPOLOGIES.glob("*.yaml"))


def _with_frontend_map(node: YamlNode) -> YamlNode:
    """Writes `frontend: dynamo` in full, so that a later `frontend.version` adds to it."""
    short = node.value.get("frontend") if isinstance(node.value, dict) else None
    if not (short and isinstance(short.value, str)):
        return node
    return replace(node.overlay(nest_under(["frontend", "type"], short)), line=node.line)


def _validated(nodes: Sequence[YamlNode]) -> tuple[list[Layer], list[Diagnostic], bool]:
    """Gives the layers without their faults, the faults, and whether a size was one of them."""
    layers: list[Layer] = []
    problems: list[Diagnostic] = []
    is_guessed = False
    for node in nodes:
        for fault in find_faults(Topology, node):
            problems.append(fault.diagnostic)
            node, has_lost_a_size = without_fault(node, fault)
            is_guessed |= has_lost_a_size
        with contextlib.suppress(InputError):
            layers.append(Layer(validate(Topology, node), node))
    if len(layers) < len(nodes):
        raise InputError(*problems)
    return layers, problems, is_guessed


def _find(name: str, beside: Path, origin: Origin | None, files: FileCache) -> Path:
    for path in (beside / os.path.expanduser(name), TOPOLOGIES / name, TOPOLOGIES / f"{name}.yaml"):
        if files.has(path):
            return path
    recipes = [f"recipes/{path.name}" for path in TOPOLOGIES.glob("recipes/*.yaml")]
    known = shipped_topologies() + (recipes if origin else [])
    message = f'"{name}" is neither a file nor a shipped topology'
    raise InputError.of("no-such-topology", message, suggest(name, known), origin)


def read_with_parents(
    path: Path,
    files: FileCache,
    node: YamlNode | None = None,
    children: tuple[Path, ...] = (),
    seen: set[Path] | None = None,
) -> list[YamlNode]:
    """The file, or this `node` of it, and all that it extends, parents first and each once."""
    real, seen = path.resolve(), seen or set()
    node = node or nest_dotted_keys(files.read(path, _label(path)))
    seen.add(real)
    assert isinstance(node.value, dict)
    extends = YamlNode({key: node.value[key] for key in node.value.keys() & {"extends"}}, node.file)
    origin, nodes = node.origin("extends"), []
    for name in validate(Topology, extends).extends:
        parent = _find(name, path.parent, origin, files)
        if parent.resolve() in (*children, real):
            remedy = "Remove the loop. To extend a shipped file of the same name, leave out .yaml."
            raise InputError.of("extends-cycle", f'"{name}" leads back here', remedy, origin)
        if parent.resolve() in seen:
            continue
        if len(seen) >= MAX_FILES:
            message = f"passes the limit of {MAX_FILES} files in one topology"
            raise InputError.of("input-too-large", message, "Merge some of them.", origin)
        nodes += read_with_parents(parent, files, None, (*children, real), seen)
    return [*nodes, inline_model_config(node, path.parent, files)]


def _label(path: Path) -> str:
    """Shipped files go by their short name, wherever orch is installed."""
    real = path.resolve()
    return str(real.relative_to(TOPOLOGIES) if real.is_relative_to(TOPOLOGIES) else path)


@dataclass(frozen=True)
class EngineFile:
    """The engine reads it on its node. orch reads it here, only to judge its values."""

    node: YamlNode | None = None  # None if this machine has no such file
    flags: dict[str, WrittenValue] = field(default_factory=dict)
    fault: str = ""  # why it could not be read


def read_engine_files(specs: Iterable[Topology]) -> dict[str, EngineFile]:
    """Gives them by their paths, as those were written."""
    blocks = (b for s in specs for b in (s, s.prefill, s.decode, s.server, *s.cases) if b)
    flags = (pair for block in blocks for pair in block.flags.items())
    paths = {
        v for name, v in flags if name.removeprefix("--") == CONFIG_FLAG and isinstance(v, str)
    }
    return {path: _read(path) for path in paths}


def _read(path: str) -> EngineFile:
    if not os.path.isfile(path):
        return EngineFile()
    try:
        node = read_file(Path(path), path)
        return EngineFile(node, validate(LaunchSettings, YamlNode({"flags": node}, path)).flags)
    except InputError as error:
        return EngineFile(fault=str(error).splitlines()[0])


_SETTINGS = frozenset(WorkerSettings.model_fields)
# Without one of these, no rule could be trusted.
_INDISPENSABLE = ("engine", "engine_version", "model", "frontend", "cases", "waive")
# Without one of these, only the rules on spelling can.
_SIZES = (
    "parallel", "workers", "mtp", "mode", "packing", "hosts", "image", "limits", "sized_for",
    "model_config", "isl", "osl", "concurrency", "dataset", "trace",
)  # fmt: skip
_STAND_INS = {"parallel": "TP1", "concurrency": "1"}


class Salvaged(NamedTuple):
    node: YamlNode
    is_guessed: bool = False  # A size has gone, so the launch is not the one that was meant.


def without_fault(node: YamlNode, fault: Fault) -> Salvaged:
    """A fault that cannot be left out stays."""
    if not (path := fault.path):
        return Salvaged(node)
    if fault.diagnostic.code == "unknown-key" and node.has(*path):
        meant = nearest(str(path[-1]), _SIZES, cutoff=0.65)
        keys = [*map(str, path[:-1]), meant or ""]
        is_beside_it = meant and not node.has(*keys) and keys[0] in (*ROLES, "sweep")
        rest = node.without(*path)
        return Salvaged(_with_stand_in(rest, keys), True) if is_beside_it else Salvaged(rest)
    if path[0] != "services" and _SETTINGS.intersection(path):
        return Salvaged(node.without(*path), "limits" in path)
    # A list, a text or a service goes whole if a part of it is bad.
    keys = [str(key) for key in itertools.takewhile(lambda step: isinstance(step, str), path)]
    keys = keys[:2] if keys[0] == "services" else keys
    while keys and not node.has(*keys):
        keys.pop()
    if not keys or keys[0] in _INDISPENSABLE or keys[-1] in ROLES:
        return Salvaged(node)
    is_a_size = keys[-1] in (*_SIZES, "sweep")
    return Salvaged(_with_stand_in(node.without(*keys), keys), is_a_size)


def _with_stand_in(node: YamlNode, keys: list[str]) -> YamlNode:
    stand_in = _STAND_INS.get(keys[-1])
    return node.overlay(nest_under(keys, YamlNode(stand_in, node.file))) if stand_in else node
