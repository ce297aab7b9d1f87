"""Writes the topology of some scripts, or a suite if they start several deployments."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from orchestrator.importers.commands.benchmarks import sweep_of
from orchestrator.importers.commands.carrying import Carrier
from orchestrator.importers.commands.config_files import call_of
from orchestrator.importers.commands.deployments import deployments_of
from orchestrator.importers.commands.pasted import as_shell
from orchestrator.importers.commands.programs import MENTION, Call, Finder
from orchestrator.importers.commands.servers import Server
from orchestrator.importers.factoring import suite_text, topology_text, unused_name
from orchestrator.importers.shell.script import Walk
from orchestrator.importers.source import Imported, inexpressible, read_source, slug
from orchestrator.importers.values import Document, present
from orchestrator.spec.diagnostics import Diagnostic, InputError, Level, Origin
from orchestrator.spec.yaml.reader import read_file_text

MAX_PASSES = 64
MAX_CALLS = 1024
_NAMES_A_MODEL = re.compile(r"""^[ \t{]*["']?model([-_]path)?["']? *:""", re.MULTILINE)
_OF_AN_ADDRESS = re.compile("PORT|ADDR|HOST|_IP|LOG")
_SETS_NO_LAUNCH = re.compile(r"activate|conda|bashrc|profile|modules?\b")


def import_commands(paths: Sequence[Path], given: Mapping[str, Sequence[str]]) -> Imported:
    """The scripts are followed once for each combination of the values in `given`."""
    made, finder = Imported(), Finder(Walk())
    calls = list(itertools.islice(_calls(paths, given, finder, made), MAX_CALLS + 1))
    if len(calls) > MAX_CALLS:
        message, remedy = f"starts over {MAX_CALLS} programs", "Import only one launch."
        raise InputError.of("input-too-large", message, remedy, calls[-1].origin)
    were_read = {name for each in finder.variables for name in each.were_read}
    carrier = Carrier(made, finder.walk.unknowns, were_read)
    servers = [Server.of(x, carrier) for x in calls if x.program.kind == "server"]
    if not servers:
        raise _no_server(paths[0], calls, finder)
    variants: dict[str, Document] = {}
    for deployment in deployments_of(calls, servers, carrier):
        document = deployment.document(carrier) | present(
            sweep=sweep_of(calls, deployment.first, made)
        )
        if document not in variants.values():
            variants[unused_name(f"line-{deployment.first.call.origin.line}", variants)] = document
    name = slug(paths[0].stem)
    comment = f"From {', '.join(path.name for path in paths)}, by `orch import commands`."
    first, *others = variants.values()
    made.files[f"{name}.yaml"] = (
        suite_text(name, variants, comment)
        if others
        else topology_text({"name": name} | first, comment)
    )
    _remark(finder, carrier, len(variants))
    return made


def _calls(
    paths: Sequence[Path], given: Mapping[str, Sequence[str]], finder: Finder, made: Imported
) -> Iterator[Call]:
    if math.prod(map(len, given.values())) > MAX_PASSES:
        message = f"has over {MAX_PASSES} combinations"
        raise InputError.of("input-too-large", message, "Give fewer.", Origin("--var"))
    for path in paths:
        text = read_file_text(path, str(path))
        if _NAMES_A_MODEL.search(text) and not MENTION.search(re.sub("#.*", "", text)):
            yield call_of(read_source(path))
            continue
        for values in itertools.product(*given.values()):
            pinned = dict(zip(given, values, strict=True))
            script = as_shell(text, str(path), finder.walk.unknowns, pinned)
            try:
                yield from finder.calls_in(script, Origin(str(path), 1), pinned)
            except RecursionError:
                remedy = "Import only its launches."
                raise inexpressible("so deep a nesting", remedy, Origin(str(path))) from None
        for number, line in enumerate(script.split("\n"), 1):
            if MENTION.search(line.partition("#")[0]):
                finder.mentions.append(Origin(str(path), number))
        if "#SBATCH" in script:
            made.not_needed(
                "the #SBATCH lines", "Those of your site go under slurm in cluster.yaml."
            )


def _no_server(path: Path, calls: Sequence[Call], finder: Finder) -> InputError:
    for call in (call for call in calls if call.program.kind == "other engine"):
        remedy = "Only SGLang's and vLLM's commands are read. `orch init` writes a file to fill in."
        return inexpressible(f"a command of {call.program.name}", remedy, call.origin)
    if finder.mentions and not calls:
        message = "has a launch that is never reached, or that cannot be read as a command"
        remedy = "If an argument or a variable selects it, give that: --var 1=prefill."
        return InputError.of("no-launch", message, remedy, finder.mentions[0])
    remedy = (
        "Name a script that has sglang.launch_server, vllm serve or their Dynamo workers, "
        "or an engine's --config file that names a model."
    )
    return InputError.of("no-launch", "starts no server", remedy, Origin(str(path)))


def _remark(finder: Finder, carrier: Carrier, deployments: int) -> None:
    made, shown = carrier.made, carrier.unknowns.shown
    for origin, text in finder.walk.unreadable:
        if MENTION.search(text) or re.search(r"\bexport\b", text):
            level: Level = "error" if MENTION.search(text) else "warning"
            made.left_out("what is not valid shell", "Mend it, and import again.", origin, level)
    for origin in finder.strays:
        why = "A shell would take them for a command. Is a backslash missing above?"
        made.left_out("the flags that begin this line", why, origin)
    for name, origin in finder.sourced:
        if not _SETS_NO_LAUNCH.search(name):
            why = "If it exports settings of the engine, add those to env."
            made.left_out(f"what {shown(name).rpartition('/')[2]} sets", why, origin)
    if carrier.own_variables:
        what = f"the script's own variables {', '.join(carrier.own_variables)}"
        made.not_needed(what, "If the engine reads one of them, add it to env.")
    defaults = {name: text for each in finder.variables for name, text in each.defaults.items()}
    if names := [
        name for name, text in defaults.items() if text and not _OF_AN_ADDRESS.search(name)
    ]:
        message = f"the script's defaults were taken for {', '.join(names)}"
        made.diagnostics.append(
            Diagnostic("note", "defaults", message, "--var NAME=VALUE sets one.")
        )
    if deployments > 1:
        message = f"it starts {deployments} deployments, so it has become a suite of them"
        remedy = "Each variant is named after its first line. --entry picks one."
        made.diagnostics.append(Diagnostic("note", "several-launches", message, remedy))
