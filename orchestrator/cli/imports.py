"""Commands that write topologies from other tools' files."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from orchestrator.cli import options
from orchestrator.cli.output import out, print_diagnostics, print_json, say
from orchestrator.diagnostics import Diagnostic, InputError, Origin

if TYPE_CHECKING:
    from orchestrator.importers.source import Imported

_Source = Annotated[Path, Argument(metavar="FILE", show_default=False)]
_Out = Annotated[Path, Option("--out", metavar="DIR", help="Where the topologies go.")]
_Force = Annotated[bool, Option("--force", help="Replace files that differ.")]


def rocm(file: _Source, to: _Out, force: _Force = False, json: options.Json = False) -> None:
    """Write a topology for each model of ROCm's vLLM benchmark catalogue."""
    from orchestrator.importers.rocm import import_rocm

    _write(import_rocm(file), to, force, json)


def inferencex(
    file: _Source,
    models: Annotated[Path, Option(metavar="FILE", help="Its amd_utils/models.yaml.")],
    key: Annotated[str, Option(help="A disaggregated SGLang key of the master config.")],
    to: _Out,
    force: _Force = False,
    json: options.Json = False,
) -> None:
    """Write the suite DIR/KEY.yaml from InferenceX's master config."""
    from orchestrator.importers.inferencex import import_inferencex

    _write(import_inferencex(file, models, key), to, force, json)


def _write(made: "Imported", folder: Path, force: bool, json: bool) -> None:
    from orchestrator.store.files import write_file

    files = {folder / name: text.encode() for name, text in made.files.items()}
    edited = [path for path, data in files.items() if path.is_file() and path.read_bytes() != data]
    if edited and not force:
        message = f"{edited[0]} exists, and differs from what would be written"
        raise InputError.of(
            "bad-out", message, "Name another folder, or add --force.", Origin("--out")
        )
    for path, data in files.items():
        write_file(path, data)
    topologies = [path for path in files if path.parent == folder]
    diagnostics = list(dict.fromkeys([*made.diagnostics, *_faults(topologies)]))
    if json:
        print_json({"files": [str(path.absolute()) for path in files], "diagnostics": diagnostics})
    else:
        out.print("\n".join(map(str, topologies)))
    print_diagnostics(diagnostics)
    if any(found.level == "error" for found in diagnostics):
        say("The files were written, but need mending before they run.")
        raise typer.Exit(InputError.exit_code)


def _faults(topologies: list[Path]) -> Iterator[Diagnostic]:
    from orchestrator.compiler.schedule import schedule
    from orchestrator.config.cluster import Cluster, ClusterFile
    from orchestrator.config.node import Node
    from orchestrator.config.suite import load_suite

    for path in topologies:
        try:
            schedule(load_suite(str(path)), ClusterFile(Cluster(), Node({}, "the default cluster")))
        except InputError as error:
            yield from (found for found in error.diagnostics if found.level == "error")
