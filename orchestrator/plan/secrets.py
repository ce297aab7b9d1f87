"""Tokens and keys, which reach the servers and nothing that orch prints, files or runs."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import AnyStr

from orchestrator.config.secrets import is_secret, variable_for
from orchestrator.plan.model import Plan, Process
from orchestrator.plan.settings import show_value

MASK = "<secret>"

_CARRIER = "ORCH_SECRET_"
# `python -m`, but that it takes some of its arguments from the environment.
_RUN_MODULE = (
    "import os, runpy, sys; "
    f'sys.argv = [os.environ[w] if w.startswith("{_CARRIER}") else w for w in sys.argv[1:]]; '
    'runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)'
)


def secrets_of(plan: Plan) -> dict[str, str]:
    """Each secret, with its `variable_for`."""
    return {
        text: variable_for(setting.key.name)
        for settings in plan.settings.values()
        for setting in settings
        for text in (
            *(setting.value if isinstance(setting.value, tuple) else [str(setting.value or "")]),
            *(old.written for old in setting.overrode),
        )
        if is_secret(setting.key.name, text) and text != show_value(None)
    }


def mask(data: AnyStr, secrets: Iterable[str]) -> AnyStr:
    for secret in sorted(secrets, key=len, reverse=True):
        for spelling in (json.dumps(secret, ensure_ascii=False)[1:-1], secret):
            if isinstance(data, str):
                data = data.replace(spelling, MASK)
            else:
                data = data.replace(spelling.encode(), MASK.encode())
    return data


def with_secrets_in_env(process: Process, secrets: Collection[str]) -> Process:
    argv, env = hidden_from_ps(process.argv, secrets)
    return replace(process, argv=argv, env=process.env | env)


def hidden_from_ps(
    argv: Sequence[str], secrets: Collection[str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """A `python -m` command that reads its secret words from this env.

    Every user of a node can read a command line, and some programs take a key only as a flag.
    """
    at = argv.index("-m") if "-m" in argv else len(argv)
    words = argv[at + 2 :]
    hidden = dict.fromkeys(word for word in words if any(secret in word for secret in secrets))
    if not (carriers := {word: f"{_CARRIER}{n}" for n, word in enumerate(hidden, 1)}):
        return tuple(argv), {}
    command = (*argv[:at], "-c", _RUN_MODULE, argv[at + 1], *(carriers.get(w, w) for w in words))
    return command, {name: word for word, name in carriers.items()}
