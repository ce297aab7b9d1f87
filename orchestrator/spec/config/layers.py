"""Loads a topology as layers: its recipes, the file itself, then each command-line override."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.spec.assets import TOPOLOGIES
from orchestrator.spec.config.checkpoint import (
    MODEL_CONFIG,
    Checkpoint,
    with_config_read,
    without_stale_configs,
)
from orchestrator.spec.config.engine_files import EngineFile, read_engine_files
from orchestrator.spec.config.files import Files
from orchestrator.spec.config.marks import EnvSetting, masked_text
from orchestrator.spec.config.node import Bare, YamlNode, nested
from orchestrator.spec.config.reader import MAX_DEPTH, read_text, undotted
from orchestrator.spec.config.salvage import without_fault
from orchestrator.spec.config.schema import S, faults_in, validate
from orchestrator.spec.config.topology import Topology
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, suggest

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
    engine_files: Mapping[str, EngineFile]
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

    def overridden(self, override: YamlNode) -> "LayeredTopology":
        overrides = [*(layer.node for layer in self.overrides), override]
        changed = layered([layer.node for layer in self.files], overrides, self.spec.name)
        return replace(
            changed,
            checkpoint=self.checkpoint,
            from_env=self.from_env,
            problems=(*self.problems, *changed.problems),
            is_guessed=self.is_guessed or changed.is_guessed,
        )


def load_topology(name_or_path: str, overrides: Sequence[YamlNode] = ()) -> LayeredTopology:
    path = locate(name_or_path, files := Files())
    changes = [with_config_read(node, Path(), files) for node in overrides]
    return layered(read_with_parents(path, files), changes, path.stem)


def locate(name_or_path: str, files: Files) -> Path:
    """`name_or_path` may also be the folder of a run."""
    in_run = os.path.join(name_or_path, "topology.yaml")
    if files.has(Path(name_or_path, "suite.json")):
        remedy = "Name the suite's own file, or the folder of one entry."
        raise InputError.of("no-such-topology", f"{name_or_path} holds a suite's results", remedy)
    return _find(in_run if files.has(Path(in_run)) else name_or_path, Path(), None, files)


def layered(read: Sequence[YamlNode], overrides: Sequence[YamlNode], name: str) -> LayeredTopology:
    layers, problems, is_guessed = _validated(list(map(_with_frontend_map, (*read, *overrides))))
    files, changes = layers[: len(read)], layers[len(read) :]

    # A topology is named after its own file, never after one that it extends.
    own, nodes = read[-1], without_stale_configs([layer.node for layer in layers], len(read))
    nodes.insert(len(read) - 1, YamlNode({"name": YamlNode(name[:100], own.file)}, own.file))
    merged = YamlNode(functools.reduce(YamlNode.overlaid, nodes).value, own.file, own.line)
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


def parse_override(text: str) -> YamlNode:
    """The layer that `--set dotted.key=YAML` stands for."""
    key, equals, value = text.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        message = f'"{masked_text("", text)}" sets nothing'
        remedy = "Write dotted.key=value, such as decode.workers=2."
        raise InputError.of("bad-override", message, remedy, Origin("--set"))
    if path[0] == "extends":
        remedy = "Write a file that extends the other one."
        raise InputError.of("bad-override", "cannot change extends", remedy, Origin("--set"))
    parsed = read_text(value, f"--set {key}", numbered=False)
    if path == [MODEL_CONFIG] and isinstance(parsed.value, str):  # A run may be resumed elsewhere.
        parsed = replace(parsed, value=os.path.abspath(os.path.expanduser(parsed.value)))
    return nested(path, _relabelled(parsed, "--set"))


def option_override(option: str, key: str, value: object) -> YamlNode:
    """The layer for an option such as --conc, which is shorthand for one key."""
    return nested(key.split("."), YamlNode(Bare(value), option))


def changed_section(key: str, section: S, overrides: Sequence[YamlNode]) -> S:
    """Changes the sweep or the eval of a running deployment, and refuses any other change."""
    text = json.dumps({key: section.model_dump(exclude_defaults=True)}, ensure_ascii=False)
    node = read_text(text, "the deployment", numbered=False)
    for override in overrides:
        if not override.has(key):
            message = f"only keys under {key} can change while the servers run"
            raise InputError.of("bad-override", message, "Give it to `orch up`.", override.origin())
        node = node.overlaid(override)
    changed: S = getattr(validate(Topology, node), key)
    return changed


def shipped_topologies() -> list[str]:
    return sorted(path.stem for path in TOPOLOGIES.glob("*.yaml"))


def _relabelled(node: YamlNode, label: str) -> YamlNode:
    if isinstance(node.value, dict):
        return YamlNode(
            {key: _relabelled(child, label) for key, child in node.value.items()}, label
        )
    if isinstance(node.value, list):
        return YamlNode([_relabelled(child, label) for child in node.value], label)
    return YamlNode(node.value, label)


def _with_frontend_map(node: YamlNode) -> YamlNode:
    """Writes `frontend: dynamo` in full, so that a later `frontend.version` adds to it."""
    short = node.value.get("frontend") if isinstance(node.value, dict) else None
    if not (short and isinstance(short.value, str)):
        return node
    return replace(node.overlaid(nested(["frontend", "type"], short)), line=node.line)


def _validated(nodes: Sequence[YamlNode]) -> tuple[list[Layer], list[Diagnostic], bool]:
    """Gives the layers without their faults, the faults, and whether a size was one of them."""
    layers: list[Layer] = []
    problems: list[Diagnostic] = []
    is_guessed = False
    for node in nodes:
        for fault in faults_in(Topology, node):
            problems.append(fault.diagnostic)
            node, has_lost_a_size = without_fault(node, fault)
            is_guessed |= has_lost_a_size
        with contextlib.suppress(InputError):
            layers.append(Layer(validate(Topology, node), node))
    if len(layers) < len(nodes):
        raise InputError(*problems)
    return layers, problems, is_guessed


def _find(name: str, beside: Path, origin: Origin | None, files: Files) -> Path:
    for path in (beside / os.path.expanduser(name), TOPOLOGIES / name, TOPOLOGIES / f"{name}.yaml"):
        if files.has(path):
            return path
    recipes = [f"recipes/{path.name}" for path in TOPOLOGIES.glob("recipes/*.yaml")]
    known = shipped_topologies() + (recipes if origin else [])
    message = f'"{name}" is neither a file nor a shipped topology'
    raise InputError.of("no-such-topology", message, suggest(name, known), origin)


def read_with_parents(
    path: Path,
    files: Files,
    node: YamlNode | None = None,
    children: tuple[Path, ...] = (),
    seen: set[Path] | None = None,
) -> list[YamlNode]:
    """The file, or this `node` of it, and all that it extends, parents first and each once."""
    real, seen = path.resolve(), seen or set()
    node = node or undotted(files.read(path, _label(path)))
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
    return [*nodes, with_config_read(node, path.parent, files)]


def _label(path: Path) -> str:
    """Shipped files go by their short name, wherever orch is installed."""
    real = path.resolve()
    return str(real.relative_to(TOPOLOGIES) if real.is_relative_to(TOPOLOGIES) else path)
