"""Writes the shell scripts of `orch plan --emit`, each of which starts one process of a plan."""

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

_HEADER = "# Written by `orch plan --emit`, which will replace or remove it."
# A script copies each secret first, since it may go on to export another value under that name.
_COPY_PREFIX = "secret_"
_ESCAPE_FOR_JSON = r"""sed -e 's/[\\"]/\\&/g' -e '$!s/$/\\n/' | tr -d '\n'"""


def emit_scripts(plan: Plan, cluster: Cluster, folder: Path) -> list[Path]:
    """Write a shell script that starts each process of the plan, and return the scripts' paths.

    A script holds no secret. It reads each secret from its environment.
    """
    paths = [folder / f"{process.name}.sh" for process in plan.processes]
    refuse_to_replace(paths, "--emit")
    _remove_earlier_scripts(folder)
    marker = PlanMarker(plan)
    for process, path in zip(plan.processes, paths, strict=True):
        write_file(path, _script_for(process, plan, cluster, marker).encode(), mode=0o700)
    return paths


def _script_for(process: Process, plan: Plan, cluster: Cluster, marker: PlanMarker) -> str:
    runtime = runtime_of_process(plan.container, cluster, process)
    if process.follows_mpi_leader:
        process = replace(process, node_variables=(*process.node_variables, mpi.DAEMON))
    launch = private_launch(runtime, process, marker, plan.model, "script", is_marked=True)
    marked = marker.process(process)
    return render_template(
        "process.sh.j2",
        plan=plan,
        process=process,
        mark=_HEADER,
        secrets=_secret_variables([*launch.argv, *launch.env.values(), *marked.files.values()]),
        env={name: _shell_word(value) for name, value in launch.env.items()},
        files=files_text(marked, _shell_word),
        command=command_text(launch.argv, quote=_shell_word),
    )


def _secret_variables(marked_texts: list[str]) -> dict[str, str]:
    """Map each secret's environment variable to the variable that a launch script copies it to.

    `marked_texts` have a placeholder in place of each secret. Only those secrets are included.
    """
    marks = MARK_PATTERN.finditer(" ".join(marked_texts))
    return {_shell_name(mark): _COPY_PREFIX + _shell_name(mark) for mark in marks}


def _shell_name(mark: re.Match[str]) -> str:
    return re.sub(r"\W", "_", mark["variable"], flags=re.ASCII)


def _shell_word(marked: str) -> str:
    """Quote a text as one shell word, with a shell variable for each secret's placeholder."""
    word = ""
    position = 0
    for mark in MARK_PATTERN.finditer(marked):
        value = f'"${_COPY_PREFIX}{_shell_name(mark)}"'
        for _ in range(escape_depth(mark)):
            value = f'"$(printf %s {value} | {_ESCAPE_FOR_JSON})"'
        before = marked[position : mark.start()]
        word += (shlex.quote(before) if before else "") + value
        position = mark.end()
    rest = marked[position:]
    return word + (shlex.quote(rest) if rest or not word else "")


def _remove_earlier_scripts(folder: Path) -> None:
    """Remove the scripts of an earlier --emit, since a leftover one would start a wrong rank."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.is_file, folder.glob("*.sh")):
            if path.read_bytes().splitlines()[1:2] == [_HEADER.encode()]:
                path.unlink()
    except OSError as error:
        message = f"cannot use {error.filename}: {error.strerror}"
        raise InputError.of("bad-out", message, "Name a folder.", Origin("--emit")) from None
