"""Joins a process's wiring and its group's settings into an env block and an argv."""

import re
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.adapters.wiring import Wiring
from orchestrator.spec.plan import Process, Setting, Value

# argparse would take such a word for the next flag, unless it is joined to its own with "=".
_LOOKS_LIKE_A_FLAG = re.compile(r"-(?![\d.]+$)")


def render(process: Process, wiring: Wiring, settings: Sequence[Setting]) -> Process:
    given = (s for s in settings if s.key.kind == "flag" and not s.is_from_file)
    flags = wiring.flags | {setting.key.name: setting.value for setting in given}
    flags |= wiring.final
    # Unbuffered, or the last lines before a crash never reach the log.
    env: dict[str, Value] = {"PYTHONUNBUFFERED": "1", **wiring.env}
    env |= {s.key.name: s.value for s in settings if s.key.kind == "env"}
    argv = [*wiring.wrapper, *wiring.program]
    for name, value in flags.items():
        argv += _words(f"--{name}", value, is_joined=wiring.joins_values)
    return replace(
        process,
        env={name: str(value) for name, value in sorted(env.items()) if value is not None},
        argv=(*argv, *wiring.trailing),
        wrapped=len(wiring.wrapper),
        files=wiring.files,
        folders=tuple(dict.fromkeys(wiring.folders)),
    )


def _words(flag: str, value: Value, *, is_joined: bool) -> tuple[str, ...]:
    if value is None:
        return ()
    if value is True:
        return (flag,)
    words = value if isinstance(value, tuple) else (str(value),)
    if len(words) == 1 and (is_joined or _LOOKS_LIKE_A_FLAG.match(words[0])):
        return (f"{flag}={words[0]}",)
    return (flag, *words)
