"""A runnable script for each process of a plan."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

from orchestrator.adapters.containers import mpi, runtime_of_process
from orchestrator.adapters.containers.hiding import private_launch
from orchestrator.results.store.files import write_file
from orchestrator.results.store.ownership import refuse_to_replace
from orchestrator.spec.assets import render_template
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.commands import command_text, files_text
from orchestrator.spec.plan.marking import PlanMarker
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.secrets.marks import MARK_PATTERN, escape_depth

_MARK = "# Written by `orch plan --emit`, which will replace or remove it."
# A script copies each secret first, since it may go on to export another value under that name.
_COPY = "secret_"
_ESCAPE_FOR_JSON = r"""sed -e 's/[\\"]/\\&/g' -e '$!s/$/\\n/' | tr -d '\n'"""


def emit_scripts(plan: Plan, cluster: Cluster, folder: Path) -> list[Path]:
    refuse_to_replace((folder / f"{process.name}.sh" for process in plan.processes), "--emit")
    _remove_earlier_scripts(folder)
    marker, paths = PlanMarker(plan), []
    for process in plan.processes:
        runtime = runtime_of_process(plan.container, cluster, process)
        if process.follows_mpi_leader:
            process = replace(process, node_variables=(*process.node_variables, mpi.DAEMON))
        launch = private_launch(runtime, process, marker, plan.model, "script", is_marked=True)
        env = {name: _reading_secrets(value) for name, value in launch.env.items()}
        values = {"plan": plan, "process": process, "env": env, "mark": _MARK}
        values["files"] = files_text(marker.process(process), _reading_secrets)
        command = command_text(launch.argv, quote=_reading_secrets)
        values["secrets"] = _variables_in([*launch.argv, *launch.env.values()], marker, process)
        script = render_template("process.sh.j2", command=command, **values)
        write_file(path := folder / f"{process.name}.sh", script.encode(), mode=0o700)
        paths.append(path)
    return paths


def _variables_in(texts: list[str], marker: PlanMarker, process: Process) -> dict[str, str]:
    """Gives the variables that a script reads, each with the shell's own name for its value."""
    marks = MARK_PATTERN.finditer(" ".join([*texts, *marker.process(process).files.values()]))
    return {_shell_name(mark): _COPY + _shell_name(mark) for mark in marks}


def _shell_name(mark: re.Match[str]) -> str:
    return re.sub(r"\W", "_", mark["variable"], flags=re.ASCII)


def _reading_secrets(marked: str) -> str:
    """One word of shell, which takes each secret in the text from the script's environment."""
    word, position = "", 0
    for mark in MARK_PATTERN.finditer(marked):
        value = f'"${_COPY}{_shell_name(mark)}"'
        for _ in range(escape_depth(mark)):
            value = f'"$(printf %s {value} | {_ESCAPE_FOR_JSON})"'
        before = marked[position : mark.start()]
        word += (shlex.quote(before) if before else "") + value
        position = mark.end()
    rest = marked[position:]
    return word + (shlex.quote(rest) if rest or not word else "")


def _remove_earlier_scripts(folder: Path) -> None:
    """A script that is left from another layout would start a wrong rank."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.is_file, folder.glob("*.sh")):
            if path.read_bytes().splitlines()[1:2] == [_MARK.encode()]:
                path.unlink()
    except OSError as error:
        message = f"cannot use {error.filename}: {error.strerror}"
        raise InputError.of("bad-out", message, "Name a folder.", Origin("--emit")) from None
