"""Where a user's first topology comes from: those shipped, a starter file, or another tool's."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.adapters.engines import ENGINES
from orchestrator.campaign.suite.schedule import schedule_suite
from orchestrator.importers.description import Description
from orchestrator.importers.pool import in_processes
from orchestrator.importers.readers.inferencex import read_inferencex
from orchestrator.importers.readers.rocm import read_rocm
from orchestrator.importers.readers.srtctl import read_srtctl
from orchestrator.importers.writer import render_files
from orchestrator.results.store.files import write_file
from orchestrator.spec.assets import TEMPLATES, TOPOLOGIES
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.suite import load_suite
from orchestrator.spec.loading.topology import shipped_topologies
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.topology import SuiteKeys, Topology
from orchestrator.spec.yaml.node import YamlNode

_STARTERS = {
    "topology": TEMPLATES / "topology.yaml",
    "cluster": TOPOLOGIES / "clusters" / "example.yaml",
}


class Written(NamedTuple):
    files: list[Path]
    topologies: list[Path]  # those of the files that are meant to be run
    diagnostics: list[Diagnostic]


def shipped() -> dict[str, str | None]:
    """Gives each shipped topology's name and description."""
    suites = (load_suite(str(TOPOLOGIES / f"{name}.yaml")) for name in shipped_topologies())
    return {suite.name: suite.description for suite in suites}


def write_starters(folder: Path) -> dict[Path, bool]:
    """Gives whether each file was written. One that exists is kept."""
    written = {}
    for kind, source in _STARTERS.items():
        schema_file, path = f".orch/{kind}.schema.json", folder / f"{kind}.yaml"
        write_file(folder / schema_file, json.dumps(editor_schema(kind)).encode())
        written[path] = not (path.exists() or path.is_symlink())
        if written[path]:
            modeline = f"# yaml-language-server: $schema={schema_file}\n"
            write_file(path, modeline.encode() + source.read_bytes())
    return written


def import_rocm(file: Path, out: Path, *, force: bool) -> Written:
    return _write(read_rocm(file), out, force)


def import_inferencex(
    file: Path,
    models: Path | None,
    key: str,
    out: Path,
    *,
    force: bool,
    recipes: Sequence[Path] = (),
) -> Written:
    return _write(read_inferencex(file, models, key, recipes), out, force)


def import_srtctl(path: Path, out: Path, *, site: Path | None, force: bool) -> Written:
    return _write(read_srtctl(path, out, site), out, force)


def import_commands(
    files: Sequence[Path], out: Path, *, given: Mapping[str, Sequence[str]], force: bool
) -> Written:
    # The shell's parser is a slow import.
    from orchestrator.importers.readers.commands import read_commands

    made = read_commands(files, given)
    written = _write(made, out, force)
    # The rules would only name the same gaps again, at their lines in the topology.
    reported = list(dict.fromkeys(made.report.diagnostics))
    is_open = any(found.level == "error" for found in reported)
    return written._replace(diagnostics=reported) if is_open else written


def _write(made: Description, folder: Path, force: bool) -> Written:
    files = {folder / name: text.encode() for name, text in render_files(made).items()}
    edited = [path for path, data in files.items() if path.is_file() and path.read_bytes() != data]
    if edited and not force:
        message = f"{edited[0]} exists, and differs from what would be written"
        remedy = "Name another folder, or add --force."
        raise InputError.of("bad-out", message, remedy, Origin("--out"))
    for path, data in files.items():
        write_file(path, data)
    topologies = {folder / topology.path: topology.nodes for topology in made.topologies}
    faults = in_processes(_faults, list(topologies.items()))
    diagnostics = dict.fromkeys(itertools.chain(made.report.diagnostics, *faults))
    return Written(list(files), list(topologies), list(diagnostics))


def _faults(written: tuple[Path, Cluster | None]) -> list[Diagnostic]:
    """A warning may depend on the nodes, so it is given only if the source describes them."""
    path, assumed = written
    cluster = ClusterFile(assumed or Cluster(), YamlNode({}, "the default cluster"))
    try:
        found: Sequence[Diagnostic] = schedule_suite(load_suite(str(path)), cluster).diagnostics
    except InputError as error:
        found = error.diagnostics
    return [each for each in found if each.level == "error" or (assumed and each.level != "note")]


def editor_schema(kind: str) -> dict[str, Any]:
    schema = (Cluster if kind == "cluster" else Topology).model_json_schema()
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    if kind == "topology":
        _add_engine_names(schema)
        schema["properties"] |= SuiteKeys.model_json_schema()["properties"]
    return schema


def _add_engine_names(schema: dict[str, Any]) -> None:
    """For completion only: which names are right depends on the version, and `plan` knows."""
    names: dict[str, dict[str, Any]] = {"flags": {}, "env": {}, "limits": {}}
    for engine in (kind(None) for kind in ENGINES.values()):
        for name, spec in engine.catalog.flags.items():
            choices = sorted({*names["flags"].get(name, {}).get("examples", ()), *spec.choices})
            names["flags"][name] = {"examples": choices} if choices else {}
        names["env"] |= {name: {} for name in engine.catalog.variables}
        names["limits"] |= {name: {} for name in engine.limits}
    for section, properties in names.items():
        schema["$defs"][section] = {"properties": properties}
        for block in (schema, schema["$defs"]["GroupSpec"], schema["$defs"]["Case"]):
            block["properties"][section]["$ref"] = f"#/$defs/{section}"
