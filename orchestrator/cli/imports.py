"""Commands that write topologies from other tools' files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from orchestrator.cli import options
from orchestrator.cli.output import out, print_diagnostics, print_json, say
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin

if TYPE_CHECKING:
    from orchestrator.api.starters import Written

_Source = Annotated[Path, Argument(metavar="FILE", show_default=False)]
_Out = Annotated[Path, Option("--out", metavar="DIR", help="Where the topologies go.")]
_Force = Annotated[bool, Option("--force", help="Replace files that differ.")]


def rocm(file: _Source, to: _Out, force: _Force = False, json: options.Json = False) -> None:
    """Write a topology for each model of ROCm's vLLM benchmark catalogue."""
    from orchestrator.api.starters import import_rocm

    _show(import_rocm(file, to, force=force), json)


def inferencex(
    file: _Source,
    key: Annotated[str, Option(help="A multi-node key of the master config.")],
    to: _Out,
    models: Annotated[
        Path | None, Option(metavar="FILE", help="For an AMD key: its amd_utils/models.yaml.")
    ] = None,
    recipes: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="For an NVIDIA key: a folder of srtctl recipes. Repeatable."),
    ] = None,
    force: _Force = False,
    json: options.Json = False,
) -> None:
    """Write the suite DIR/KEY.yaml from InferenceX's master config."""
    from orchestrator.api.starters import import_inferencex

    _show(import_inferencex(file, models, key, to, force=force, recipes=recipes or ()), json)


def srtctl(
    path: Annotated[Path, Argument(help="A recipe, or a folder of them.", show_default=False)],
    to: _Out,
    site: Annotated[
        Path | None,
        Option(metavar="FILE", help="srtslurm.yaml: resolves aliases, and gives DIR/cluster.yaml."),
    ] = None,
    force: _Force = False,
    json: options.Json = False,
) -> None:
    """Write a topology, or a suite, for each of NVIDIA's srtctl recipes."""
    from orchestrator.api.starters import import_srtctl

    _show(import_srtctl(path, to, site=site, force=force), json, gather=True)


def commands(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Scripts, pasted commands, or an engine's --config file."),
    ],
    to: _Out,
    var: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A variable that the script needs. Repeatable."),
    ] = None,
    force: _Force = False,
    json: options.Json = False,
) -> None:
    """Write a topology from SGLang's or vLLM's launch commands. Nothing is run."""
    from orchestrator.api.starters import import_commands

    given: dict[str, list[str]] = {}
    for assignment in var or ():
        if not (found := re.fullmatch(r"(?s)\$?(\w+)=(.*)", assignment)):
            remedy = "Write NAME=VALUE, or 1=VALUE for the script's first argument."
            raise InputError.of(
                "bad-value", f'"{assignment}" sets nothing', remedy, Origin("--var")
            )
        given.setdefault(found[1], []).append(found[2])
    _show(import_commands(files, to, given=given, force=force), json)


def _show(written: "Written", json: bool, *, gather: bool = False) -> None:
    files, topologies, diagnostics = written
    if json:
        print_json({"files": [str(path.absolute()) for path in files], "diagnostics": diagnostics})
    else:
        out.print("\n".join(map(str, topologies)))
    print_diagnostics(_gathered(diagnostics) if gather else diagnostics)
    if any(found.level == "error" for found in diagnostics):
        if files:
            say("The files that are listed were written, but the errors above need mending.")
        raise typer.Exit(InputError.exit_code)


def _gathered(diagnostics: Iterable[Diagnostic]) -> Iterator[Diagnostic]:
    """Shows a warning for the first file that has it. Errors are all shown, and come last."""
    alike: dict[object, list[Diagnostic]] = {}
    for found in sorted(diagnostics, key=lambda found: found.level == "error"):
        kind = (found.code, re.sub(r'"[^"]*"|\d+|(, for | \(in ).*', "", found.message))
        alike.setdefault(found if found.level == "error" else kind, []).append(found)
    for first, *others in alike.values():
        file = first.origin and first.origin.file
        elsewhere = {each.origin.file for each in others if each.origin} - {file}
        here = [first, *(each for each in others if (each.origin and each.origin.file) == file)]
        yield from here[:-1]
        more = f"\nAlso in {len(elsewhere)} more, which --json lists." if elsewhere else ""
        yield replace(here[-1], remedy=(here[-1].remedy + more).strip())
