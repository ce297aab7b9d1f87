"""A suite: a topology with `variants` or a `matrix`, which stands for many topologies."""

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, suggest
from orchestrator.spec.loading.checkpoint import inline_model_config
from orchestrator.spec.loading.files import FileCache
from orchestrator.spec.loading.topology import (
    LayeredTopology,
    find_topology_file,
    merge_layers,
    read_with_parents,
)
from orchestrator.spec.schema.topology import SuiteKeys, Topology, VariantKeys
from orchestrator.spec.schema.validation import Schema, validate
from orchestrator.spec.secrets.environment import FromEnv, can_hide
from orchestrator.spec.secrets.recognition import is_secret
from orchestrator.spec.yaml.node import YamlNode, nest_under
from orchestrator.spec.yaml.reader import MAX_DEPTH

MAX_ENTRIES = 512
_LABEL_CHARACTERS = 40
_Choice = tuple[str, YamlNode]  # its part of an entry's name, and its layer


@dataclass(frozen=True)
class Entry:
    path: tuple[str, ...]  # its variant's name, then its value on each axis
    topology: LayeredTopology

    @property
    def name(self) -> str:
        return "/".join(self.path)


@dataclass(frozen=True)
class Suite:
    """A plain topology loads as a suite of one entry, whose path is empty."""

    name: str
    description: str | None
    entries: list[Entry]
    interleave: bool = False
    paths: Sequence[tuple[str, ...]] = ()  # of all its entries, also those that `narrowed` left out

    @property
    def is_plain(self) -> bool:
        return not self.entries[0].path

    def select(self, wanted: str | None) -> "Suite":
        """Keeps the entries whose name has each of these parts, or else has it between hyphens."""
        parts = set(wanted.split("/")) if wanted else set()
        exact = [e for e in self.entries if parts <= set(e.name.split("/")) or e.name == wanted]
        named = [] if self.is_plain else self.entries
        if chosen := exact or [
            e for e in named if f"-{wanted}-" in f"-{e.name}-".replace("/", "-")
        ]:
            return replace(self, entries=chosen)
        known = dict.fromkeys(part for entry in self.entries for part in (*entry.path, entry.name))
        remedy = "It is not a suite." if self.is_plain else suggest(str(wanted), known)
        message = f'{self.name} has no entry "{wanted}"'
        raise InputError.of(
            "bad-value", message, remedy or "`orch plan` lists them.", Origin("--entry")
        )

    def only(self) -> LayeredTopology:
        if len(self.entries) > 1:
            raise InputError.of(
                "is-a-suite",
                f"{self.name} has {len(self.entries)} entries, and this command takes one",
                f"Pick one, as in --entry {self.entries[0].name}. `orch run` runs them all.",
            )
        return self.entries[0].topology


def load_suite(
    name_or_path: str, overrides: Sequence[YamlNode] = (), source: FileCache | None = None
) -> Suite:
    path = find_topology_file(name_or_path, source := source or FileCache())
    files, given = read_with_parents(path, source), YamlNode({}, str(path))
    overrides = [inline_model_config(node, Path(), source) for node in overrides]
    base, changes = ([_split(node, SuiteKeys)[1] for node in each] for each in (files, overrides))
    for node in (*files, *overrides):
        given = given.overlay(_split(node, SuiteKeys)[0])
    keys = validate(SuiteKeys, given)
    if not (keys.variants or keys.matrix):
        topology = merge_layers(base, changes, path.stem)
        return Suite(topology.spec.name, topology.spec.description, [Entry((), topology)])

    # A name that is given as an option is the suite's, and not that of every entry.
    head = YamlNode({"name": YamlNode(path.stem[:100], str(path))}, str(path))
    for node in (base[-1], *changes):
        head = head.overlay(_only(node, "name", "description"))
    about, changes = validate(Topology, head), [node.without("name") for node in changes]
    entries = list(_entries(path, source, given, base, changes))
    return Suite(about.name, about.description, entries, keys.interleave, [e.path for e in entries])


def _entries(
    path: Path,
    source: FileCache,
    given: YamlNode,
    base: Sequence[YamlNode],
    changes: Sequence[YamlNode],
) -> Iterator[Entry]:
    variants = _items(given, "variants")
    shared, axes = _axes(given), []
    for own_axes in map(_axes, variants or [YamlNode({}, given.file)]):
        axes.append(own_axes | {key: shared[key] for key in shared if key not in own_axes})
    if (count := sum(math.prod(map(len, each.values())) for each in axes)) > MAX_ENTRIES:
        message = f"has {count} entries, past the limit of {MAX_ENTRIES}"
        raise InputError.of("input-too-large", message, "Split it.", Origin(given.file))
    problems: list[Diagnostic] = []
    taken: Counter[str] = Counter()
    for variant, own_axes in itertools.zip_longest(variants, axes):
        layers, head = list(base), []
        try:
            if variant:
                own, rest = _split(variant, VariantKeys)
                layers += _with_parents(path, source, _undotted(rest))
                head = [_unique(validate(VariantKeys, own).name, layers, taken, own)]
            warnings = list(_overridden(own_axes, changes))
            read_axes = [
                [(label, _with_parents(path, source, layer)) for label, layer in axis]
                for axis in own_axes.values()
            ]
            for choices in itertools.product(*read_axes):
                names = (*head, *(label for label, _ in choices))
                where = variant or given
                named = YamlNode(
                    {"name": YamlNode("/".join(names)[-100:], where.file)}, where.file, where.line
                )
                read = [*layers, *(layer for _, chosen in choices for layer in chosen), named]
                topology = merge_layers(read, changes, "")
                yield Entry(names, replace(topology, problems=(*topology.problems, *warnings)))
        except InputError as error:
            problems += error.diagnostics
    if problems:
        raise InputError(*dict.fromkeys(problems))


def _with_parents(path: Path, source: FileCache, layer: YamlNode) -> list[YamlNode]:
    *parents, _ = read = read_with_parents(path, source, layer)
    if any(parent.has(key) for parent in parents for key in SuiteKeys.model_fields):
        remedy = "An entry is one topology. Extend the file that the suite extends."
        raise InputError.of("is-a-suite", "names a suite", remedy, layer.origin("extends"))
    return read


def _overridden(axes: Iterable[str], changes: Sequence[YamlNode]) -> Iterator[Diagnostic]:
    for key, change in itertools.product(axes, changes):
        if change.has(*(path := key.split("."))) and not _is_map(change, path):
            message = "replaces an axis of the matrix, so entries are named for values not in force"
            remedy = "To keep only some of that axis, use --entry."
            yield Diagnostic("warning", "axis-overridden", message, remedy, change.origin(*path))


def _is_map(node: YamlNode, path: Sequence[str]) -> bool:
    return isinstance(functools.reduce(operator.getitem, path, node.plain()), dict)


def _unique(name: str, layers: Sequence[YamlNode], taken: Counter[str], where: YamlNode) -> str:
    """Without a name of its own, a variant goes by its layout."""
    if name and taken[name.lower()]:
        message = f'"{name}" is the name of an earlier variant'
        raise InputError.of("duplicate-key", message, "Give each its own.", where.origin("name"))
    if not name:
        spec = merge_layers(layers, (), "variant").spec
        groups = {"P": spec.prefill, "D": spec.decode, "": spec.server}
        shapes = (f"{g.workers}{role}x{g.parallel or ''}" for role, g in groups.items() if g)
        name = "-".join(shapes) or "variant"
    stem = name
    while taken[name.lower()]:
        taken[stem.lower()] += 1
        name = f"{stem}-{taken[stem.lower()]}"
    taken[name.lower()] = 1
    return name


def _axes(owner: YamlNode) -> dict[str, list[_Choice]]:
    keys = validate(VariantKeys, _only(owner, "matrix")).matrix
    return {key: _axis(_fields(owner)["matrix"], key) for key in keys}


def _axis(matrix: YamlNode, key: str) -> list[_Choice]:
    values = _items(matrix, key)
    if len({repr(value.plain()) for value in values}) < len(values):
        raise InputError.of("duplicate-key", "has a value twice", "Keep one.", matrix.origin(key))
    labels = [_label(key, value) for value in values]
    if not all(labels) or len({label.lower() for label in labels}) < len(labels):
        labels = [str(number + 1) for number in range(len(values))]
    return [
        (f"{key.removeprefix('sweep.')}={label}", _undotted(replace(value, value={key: value})))
        for label, value in zip(labels, values, strict=True)
    ]


def _label(key: str, value: YamlNode) -> str:
    """Empty for what cannot name a folder, or might be a secret."""
    text = "null" if value.value is None else value.value
    if not isinstance(text, str) or is_secret(key, text):
        return ""
    if isinstance(text, FromEnv) and can_hide([key]):
        return ""
    is_plain = re.fullmatch(r"[\w.+,:/-]+", text, re.ASCII)
    label = re.split("[:/]", text)[-1] if is_plain else ""  # an image goes by its tag
    return "" if re.search(r"[A-Za-z0-9]{20}", label) else label[-_LABEL_CHARACTERS:]


def _undotted(node: YamlNode) -> YamlNode:
    """`decode.mtp: 1` stands for `decode: {mtp: 1}`."""
    layer = YamlNode({}, node.file, node.line)
    for key, value in _fields(node).items():
        path = key.split(".")
        if not all(path) or len(path) > MAX_DEPTH or path[0] in SuiteKeys.model_fields:
            remedy = "Give a key of a topology, such as decode.workers."
            raise InputError.of("unknown-key", "does not fit here", remedy, node.origin(key))
        layer = layer.overlay(nest_under(path, value))
    return layer


def _fields(node: YamlNode) -> dict[str, YamlNode]:
    assert isinstance(node.value, dict)
    return node.value


def _items(node: YamlNode, key: str) -> list[YamlNode]:
    found = _fields(node).get(key)
    return found.value if found and isinstance(found.value, list) else []


def _only(node: YamlNode, *keys: str) -> YamlNode:
    return replace(node, value={k: v for k, v in _fields(node).items() if k in keys})


def _split(node: YamlNode, schema: type[Schema]) -> tuple[YamlNode, YamlNode]:
    """The keys that the schema has, and the rest."""
    others = _fields(node).keys() - schema.model_fields.keys()
    return _only(node, *schema.model_fields), _only(node, *others)
