"""Takes secrets off command lines, which every user of a node can read with `ps`.

Each goes into a variable. Python puts it back among its arguments once it runs, and a shell reads a
set-up script from there. Any other program must be given its arguments openly, so a shell adds them
last, inside the container.
"""

import copy
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from orchestrator.adapters.containers.base import Command, Launch, Runtime
from orchestrator.spec.plan import Model, Process
from orchestrator.spec.plan.marking import CONTAINER_ARGS, PlanMarker
from orchestrator.spec.plan.secrets import mask
from orchestrator.spec.secrets.marks import Marker, has_marks

_FOR_PYTHON, _FOR_A_SHELL, _SETUP = "ORCH_SECRET_", "ORCH_ARGUMENT_", "ORCH_SETUP"
_RESTORE = (
    "import os, sys; "
    f'sys.argv = [os.environ[w] if w.startswith("{_FOR_PYTHON}") else w for w in sys.argv]'
)
_RUN_MODULE = (
    f"{_RESTORE}; import runpy; del sys.argv[0]; "
    'runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)'
)
_RUN_CODE = f"{_RESTORE}; exec(sys.argv.pop(1))"
_RUN_PROGRAM = (
    f'for w; do shift; case $w in {_FOR_A_SHELL}[0-9]*) eval "w=\\$$w";; esac; '
    'set -- "$@" "$w"; done; exec "$@"'
)
_PYTHON = re.compile(r"python[\d.]*")
# These services are one binary, whose image may have no shell.
_WITHOUT_A_SHELL = ("etcd", "nats")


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
    """Wraps the process so that its command shows no secret. `name` renames its container.

    With `is_marked`, the launch has a mark in the place of each secret, as a script needs.
    """
    marked = marker.process(process)
    process = marked if is_marked else process
    secret_variables = [name for name, value in marked.env.items() if has_marks(value)]
    argv, env = _hidden_argv(process, [has_marks(word) for word in marked.argv])

    runtime = copy.copy(runtime)
    if runtime.setup and has_marks(marked.setup):
        runtime.script, env[_SETUP] = f'eval "${_SETUP}"', process.setup
    variables, left = split_container_args(runtime, marker, is_marked=is_marked)
    env |= variables
    runtime.cluster = runtime.cluster.model_copy(update={"container_args": left})
    hidden = replace(
        process,
        name=name or process.name,
        argv=argv,
        env=process.env | env,
        secret_variables=(*secret_variables, *env),
    )
    return runtime.launch(hidden, model, deployment_id)


def _hidden_argv(process: Process, is_secret: Sequence[bool]) -> tuple[Command, dict[str, str]]:
    start = python_arguments_start(process)
    argv, env = _through_python(process.argv, is_secret, start)
    if not any(is_secret[:start]) or process.name in _WITHOUT_A_SHELL:
        return argv, env
    words = list(argv)
    for index in range(start):
        if is_secret[index]:
            env[f"{_FOR_A_SHELL}{index}"], words[index] = words[index], f"{_FOR_A_SHELL}{index}"
    return ("sh", "-c", _RUN_PROGRAM, "sh", *words), env


def python_arguments_start(process: Process) -> int:
    """The index in `argv` of what follows `python -m MODULE` or `python -c CODE`, or its length."""
    command = process.command
    program = posixpath.basename(command[0])
    # The cluster file may give the engine's interpreter any name.
    is_python = _PYTHON.fullmatch(program) if process.kind == "service" else program != "sh"
    return process.wrapped + (_after_program(command) if is_python else len(command))


def _after_program(command: Sequence[str]) -> int:
    for index, word in enumerate(command[1:-1], 1):
        if word in ("-m", "-c"):
            return index + 2
        if not re.fullmatch(r"-[A-Za-z]", word):
            break
    return len(command)


def _through_python(
    argv: Sequence[str], is_secret: Sequence[bool], start: int
) -> tuple[Command, dict[str, str]]:
    secrets = dict.fromkeys(argv[n] for n in range(start, len(argv)) if is_secret[n])
    if not secrets:
        return tuple(argv), {}
    carriers = {word: f"{_FOR_PYTHON}{number}" for number, word in enumerate(secrets, 1)}
    words = (carriers[argv[n]] if is_secret[n] else argv[n] for n in range(start, len(argv)))
    option, program = argv[start - 2 : start]
    runner = _RUN_MODULE if option == "-m" else _RUN_CODE
    command = (*argv[: start - 2], "-c", runner, program, *words)
    return command, {variable: word for word, variable in carriers.items()}


def hide_secret_arguments(
    argv: Sequence[str], secrets: Collection[str]
) -> tuple[Command, dict[str, str]]:
    """Gives a `python -m` command that reads its secret words from variables, and those."""
    pairs = zip(argv, Marker().in_words(argv), strict=True)
    is_secret = [has_marks(marked) or mask(word, secrets) != word for word, marked in pairs]
    return _through_python(argv, is_secret, _after_program(argv))


def split_container_args(
    runtime: Runtime, marker: PlanMarker, *, is_marked: bool
) -> tuple[dict[str, str], list[str]]:
    """Takes each secret `--env NAME=VALUE` out of `container_args`. Gives those, and the rest."""
    arguments = runtime.cluster.container_args
    variables: dict[str, str] = {}
    left: list[str] = []
    for word, marked in zip(arguments, marker.words(CONTAINER_ARGS, arguments), strict=True):
        option, _, rest = word.partition("=")
        is_joined = option in runtime.env_options
        follows_option = bool(left) and left[-1] in runtime.env_options
        assigned = runtime.variables_in(rest if is_joined else word)
        if not (has_marks(marked) and (is_joined or follows_option) and assigned):
            left.append(marked if is_marked else word)
            continue
        if follows_option:
            left.pop()
        for name, value in assigned.items():
            variables[name] = value
            if is_marked:
                marked_value = marked.partition(f"{name}=")[2] if len(assigned) == 1 else ""
                variables[name] = marked_value or marker.marker.mark(value, name)
    return variables, left
