"""Describes the launch of some scripts, or a suite if they start several deployments."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.importers.description import (
    Description,
    Launch,
    Report,
    TopologyFile,
    inexpressible,
)
from orchestrator.importers.readers.commands.benchmarks import describe_workload
from orchestrator.importers.readers.commands.deployments import group_into_deployments
from orchestrator.importers.readers.commands.pasted import as_shell_script
from orchestrator.importers.readers.commands.programs import ANY_PROGRAM, Call, CallFinder
from orchestrator.importers.readers.commands.resolver import Resolver
from orchestrator.importers.readers.commands.servers import config_file_call
from orchestrator.importers.readers.sources import read_source, slug
from orchestrator.spec.diagnostics import InputError, Level, Origin
from orchestrator.spec.yaml.reader import read_file_text

MAX_PASSES = 64
MAX_CALLS = 1024
_MODEL_KEY = re.compile(r"""^[ \t{]*["']?model([-_]path)?["']? *:""", re.MULTILINE)
_ADDRESS_OR_LOG_VARIABLE = re.compile("PORT|ADDR|HOST|_IP|LOG")
_ENVIRONMENT_SCRIPT = re.compile(r"activate|conda|bashrc|profile|modules?\b")


def read_commands(paths: Sequence[Path], variables: Mapping[str, Sequence[str]]) -> Description:
    """Import the servers that shell scripts start as a topology, named after the first file.

    Several deployments become a suite. `variables` holds the values of --var. Each script is
    interpreted once for each combination of them, so that a script which starts one role at a time
    can give both roles.
    """
    report = Report()
    finder = CallFinder()
    all_calls = _find_calls(paths, _combinations(variables), finder, report)
    calls = list(itertools.islice(all_calls, MAX_CALLS + 1))
    if len(calls) > MAX_CALLS:
        message, remedy = f"starts over {MAX_CALLS} programs", "Import only one launch."
        raise InputError.of("input-too-large", message, remedy, calls[-1].origin)
    if not any(call.program.kind == "server" for call in calls):
        raise _no_server_error(paths[0], calls, finder.mentions)

    names_read = {name for shell in finder.shells for name in shell.names_read}
    resolver = Resolver(report, finder.walk.unknowns, names_read)
    launches = describe_calls(calls, resolver)
    name = slug(paths[0].stem)
    topology = TopologyFile(f"{name}.yaml", ", ".join(path.name for path in paths), launches)
    _report_skipped_lines(finder, report)
    _report_variables(finder, resolver)
    if len(launches) == 1:
        launches[0].name = name
    else:
        topology.suite_name = name
        message = (
            f"the script starts {len(launches)} deployments, so the import wrote a suite of them"
        )
        remedy = (
            "Each variant is named after the line of its first server. Select one with --entry."
        )
        report.add("note", "several-launches", message, remedy)
    return Description("commands", report, [topology])


def describe_calls(calls: Sequence[Call], resolver: Resolver) -> list[Launch]:
    """Return a topology's settings for each distinct deployment that a script's commands start.

    Each is named after the line of its first server, as in "line-12".
    """
    launches: list[Launch] = []
    for deployment in group_into_deployments(calls, resolver):
        launch = deployment.describe()
        launch.sweep = describe_workload(calls, deployment.first_server, resolver.report)
        if not any(launch == replace(earlier, name=None) for earlier in launches):
            launch.name = f"line-{deployment.first_server.call.origin.line}"
            launches.append(launch)
    return launches


def _combinations(variables: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    if math.prod(map(len, variables.values())) > MAX_PASSES:
        message = f"has over {MAX_PASSES} combinations"
        raise InputError.of("input-too-large", message, "Give fewer values.", Origin("--var"))
    products = itertools.product(*variables.values())
    return [dict(zip(variables, values, strict=True)) for values in products]


def _find_calls(
    paths: Sequence[Path],
    combinations: Sequence[Mapping[str, str]],
    finder: CallFinder,
    report: Report,
) -> Iterator[Call]:
    """Yield each server, router or benchmark that these scripts or engine config files start.

    A script is interpreted once for each of `combinations`, which hold values from --var.
    """
    for path in paths:
        text = read_file_text(path, str(path))
        is_config_file = _MODEL_KEY.search(text) and not ANY_PROGRAM.search(re.sub("#.*", "", text))
        if is_config_file:
            yield config_file_call(read_source(path))
            continue
        for pinned in combinations:
            script = as_shell_script(text, str(path), finder.walk.unknowns, pinned)
            try:
                yield from finder.find_calls(script, Origin(str(path), 1), pinned)
            except RecursionError:
                remedy = "Import a copy of the script that has only the launch commands."
                raise inexpressible(
                    "a script that is nested this deeply", remedy, Origin(str(path))
                ) from None
        if "#SBATCH" in script:
            why = "Put your site's sbatch options under slurm in cluster.yaml."
            report.not_needed("the #SBATCH lines", why)


def _no_server_error(path: Path, calls: Sequence[Call], mentions: Sequence[Origin]) -> InputError:
    """Return the error that best explains why the scripts start no server that can be imported."""
    for call in calls:
        if call.program.kind == "other engine":
            remedy = (
                "Only SGLang's and vLLM's commands are read. `orch init` writes a file to fill in."
            )
            return inexpressible(f"a command of {call.program.name}", remedy, call.origin)
    if mentions and not calls:
        message = "has a launch that is never reached, or that cannot be read as a command"
        remedy = (
            "If an argument or a variable selects the launch, give its value, as in --var "
            "1=prefill."
        )
        return InputError.of("no-launch", message, remedy, mentions[0])
    remedy = (
        "Name a script that has sglang.launch_server, vllm serve or their Dynamo workers, "
        "or an engine's --config file that names a model."
    )
    return InputError.of("no-launch", "starts no server", remedy, Origin(str(path)))


def _report_skipped_lines(finder: CallFinder, report: Report) -> None:
    """Warn of the lines of imported shell scripts that were skipped, but may affect the servers.

    These are invalid shell, lines that begin with a flag, and `source` commands.
    """
    for origin, text in finder.walk.syntax_errors:
        if ANY_PROGRAM.search(text) or re.search(r"\bexport\b", text):
            level: Level = "error" if ANY_PROGRAM.search(text) else "warning"
            report.left_out(
                "what is not valid shell", "Fix the syntax, and import again.", origin, level
            )
    for origin in finder.stray_flags:
        why = (
            "A shell would run these flags as a command. Is a backslash missing on the line above?"
        )
        report.left_out("the flags that begin this line", why, origin)
    for path, origin in finder.sourced_files:
        if not _ENVIRONMENT_SCRIPT.search(path):
            name = finder.walk.unknowns.with_placeholders(path).rpartition("/")[2]
            why = "If that file exports settings of the engine, add them under env in the topology."
            report.left_out(f"what {name} sets", why, origin)


def _report_variables(finder: CallFinder, resolver: Resolver) -> None:
    """Tell the user which of a shell script's exports were dropped, and which defaults applied.

    An export is dropped if it seems meant for the script itself, and not for the engine.
    """
    if resolver.script_variables:
        what = f"the script's own variables {', '.join(resolver.script_variables)}"
        resolver.report.not_needed(what, "If the engine reads one of them, add it to env.")
    defaults: dict[str, str] = {}
    for shell in finder.shells:
        defaults |= shell.defaults_used
    names = [
        name
        for name, text in defaults.items()
        if text and not _ADDRESS_OR_LOG_VARIABLE.search(name)
    ]
    if names:
        message = f"the script's defaults were used for {', '.join(names)}"
        resolver.report.add(
            "note", "defaults", message, "To use another value, import again with --var NAME=VALUE."
        )
