"""Takes secrets off command lines, which every user of a node can read with `ps`.

Each secret word goes into a variable, and the variable's name takes its place. A Python program
puts the word back among its arguments once it runs, and a shell reads a set-up script from its
variable. Any other program must be given its arguments openly, so a shell adds them at the last
moment, inside the container.

A mark is the placeholder that `spec/secrets` writes where a secret stood. This module finds the
secret words by marking a copy of the process.
"""

import copy
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from orchestrator.adapters.containers.base import Command, Launch, Runtime
from orchestrator.adapters.services import service_kind
from orchestrator.spec.plan import Model, Process
from orchestrator.spec.plan.marking import CONTAINER_ARGS, PlanMarker
from orchestrator.spec.plan.secrets import mask
from orchestrator.spec.secrets.marks import Marker, has_marks

_PYTHON_VARIABLE_PREFIX = "ORCH_SECRET_"
_SHELL_VARIABLE_PREFIX = "ORCH_ARGUMENT_"
_SETUP_VARIABLE = "ORCH_SETUP"

_RESTORE_ARGV = (
    "import os, sys; "
    f'sys.argv = [os.environ[w] if w.startswith("{_PYTHON_VARIABLE_PREFIX}") else w '
    "for w in sys.argv]"
)
_RUN_MODULE = (
    f"{_RESTORE_ARGV}; import runpy; del sys.argv[0]; "
    'runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)'
)
_RUN_CODE = f"{_RESTORE_ARGV}; exec(sys.argv.pop(1))"
_RUN_PROGRAM = (
    f'for w; do shift; case $w in {_SHELL_VARIABLE_PREFIX}[0-9]*) eval "w=\\$$w";; esac; '
    'set -- "$@" "$w"; done; exec "$@"'
)
_PYTHON = re.compile(r"python[\d.]*")


def private_launch(
    runtime: Runtime,
    process: Process,
    marker: PlanMarker,
    model: Model | None,
    deployment_id: str,
    *,
    name: str = "",
    is_marked: bool = False,
) -> Launch:
    """Return the command that starts a process under a runtime, with no secret on its command line.

    `name` gives the container another name than the process's. With `is_marked`, the variables have
    a placeholder in the place of each secret, as an exported script needs.
    """
    marked = marker.process(process)
    if is_marked:
        process = marked
    secret_variables = [variable for variable, value in marked.env.items() if has_marks(value)]
    argv, secret_env = _hide_arguments(process, [has_marks(word) for word in marked.argv])

    runtime = copy.copy(runtime)
    if runtime.setup and has_marks(marked.setup):
        runtime.setup_argument = f'eval "${_SETUP_VARIABLE}"'
        secret_env[_SETUP_VARIABLE] = process.setup
    variables, other_args = split_container_args(runtime, marker, is_marked=is_marked)
    secret_env |= variables
    runtime.cluster = runtime.cluster.model_copy(update={"container_args": other_args})
    hidden = replace(
        process,
        name=name or process.name,
        argv=argv,
        env=process.env | secret_env,
        secret_variables=(*secret_variables, *secret_env),
    )
    return runtime.launch(hidden, model, deployment_id)


def hide_secret_arguments(
    argv: Sequence[str], secrets: Collection[str]
) -> tuple[Command, dict[str, str]]:
    """Rewrite a `python -m` command so that it reads its secret arguments from variables.

    Return the new command and those variables. An argument is secret if it contains one of
    `secrets`, or looks like a credential.
    """
    pairs = zip(argv, Marker().in_words(argv), strict=True)
    is_secret = [has_marks(marked) or mask(word, secrets) != word for word, marked in pairs]
    return _hide_python_arguments(argv, is_secret, _first_python_argument(argv))


def _hide_arguments(process: Process, is_secret: Sequence[bool]) -> tuple[Command, dict[str, str]]:
    """Return the process's command without its secret words, and the variables that hold them."""
    start = python_arguments_start(process)
    argv, env = _hide_python_arguments(process.argv, is_secret, start)
    # A service such as etcd is one binary, whose image may have no shell.
    if not any(is_secret[:start]) or service_kind(process.name).is_infrastructure:
        return argv, env
    words = list(argv)
    for index in range(start):
        if is_secret[index]:
            variable = f"{_SHELL_VARIABLE_PREFIX}{index}"
            env[variable] = words[index]
            words[index] = variable
    return ("sh", "-c", _RUN_PROGRAM, "sh", *words), env


def python_arguments_start(process: Process) -> int:
    """Return the index in `argv` of the first word after `python -m MODULE` or `python -c CODE`.

    For any other command, return the length of `argv`.
    """
    program = posixpath.basename(process.command[0])
    # The cluster file may give the engine's interpreter any name.
    is_python = _PYTHON.fullmatch(program) if process.kind == "service" else program != "sh"
    if not is_python:
        return len(process.argv)
    return process.wrapped + _first_python_argument(process.command)


def _first_python_argument(command: Sequence[str]) -> int:
    for index, word in enumerate(command[1:-1], 1):
        if word in ("-m", "-c"):
            return index + 2
        if not re.fullmatch(r"-[A-Za-z]", word):  # Only options such as -u may come before those.
            break
    return len(command)


def _hide_python_arguments(
    argv: Sequence[str], is_secret: Sequence[bool], start: int
) -> tuple[Command, dict[str, str]]:
    """Move a Python program's secret arguments, which begin at index `start`, into variables.

    Return a command that puts them back in `sys.argv` and then runs the program, and the variables.
    """
    variable_of: dict[str, str] = {}
    arguments = list(argv[start:])
    for index, word in enumerate(arguments):
        if is_secret[start + index]:
            variable = f"{_PYTHON_VARIABLE_PREFIX}{len(variable_of) + 1}"
            arguments[index] = variable_of.setdefault(word, variable)
    if not variable_of:
        return tuple(argv), {}
    option, program = argv[start - 2 : start]
    runner = _RUN_MODULE if option == "-m" else _RUN_CODE
    command = (*argv[: start - 2], "-c", runner, program, *arguments)
    return command, {variable: word for word, variable in variable_of.items()}


def split_container_args(
    runtime: Runtime, marker: PlanMarker, *, is_marked: bool
) -> tuple[dict[str, str], list[str]]:
    """Take each `--env NAME=VALUE` that holds a secret out of the cluster's `container_args`.

    Return those variables, and the arguments that remain. With `is_marked`, both have a placeholder
    in the place of each secret.
    """
    arguments = runtime.cluster.container_args
    variables: dict[str, str] = {}
    remaining: list[str] = []
    for word, marked in zip(arguments, marker.words(CONTAINER_ARGS, arguments), strict=True):
        option, _, joined_value = word.partition("=")
        is_joined = option in runtime.env_options  # The word is --env=NAME=VALUE.
        follows_option = bool(remaining) and remaining[-1] in runtime.env_options
        assignments = runtime.variables_in(joined_value if is_joined else word)
        if not (has_marks(marked) and (is_joined or follows_option) and assignments):
            remaining.append(marked if is_marked else word)
            continue
        if follows_option:
            remaining.pop()
        for name, value in assignments.items():
            variables[name] = value
            if is_marked:
                # If one word sets several variables, each of their values is marked whole.
                marked_value = marked.partition(f"{name}=")[2] if len(assignments) == 1 else ""
                variables[name] = marked_value or marker.marker.mark(value, name)
    return variables, remaining
