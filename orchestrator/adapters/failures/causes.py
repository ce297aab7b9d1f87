"""Names a cause, where the log and the launch both support one."""

import re
import signal
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from string import Template
from typing import NamedTuple

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.failures.log import Line
from orchestrator.adapters.failures.signatures import Kind, Signature, known_messages

NEAR_LINES = 12  # on each side, not counting repeats


@dataclass(frozen=True)
class Launched:
    """What is known of the process that wrote a log."""

    engine: str | None
    command: str  # its env and argv. Without a plan this is the log, which often repeats them
    is_planned: bool


@dataclass(frozen=True)
class Cause:
    code: str
    kind: Kind
    text: str  # empty if there is only something to try
    remedy: str


def cause_of(
    said: str, around: str, launched: Launched, fits: Callable[[Signature], bool]
) -> Cause | None:
    """`said` is an error's text, and `around` that of the lines near it."""
    for signature in filter(fits, known_messages().signatures):
        is_others = launched.is_planned and signature.engine not in (None, launched.engine)
        if is_others or not (found := re.search(signature.pattern, said)):
            continue
        if re.search(signature.near, around) and re.search(signature.launch, launched.command):
            return _filled(signature, found.groupdict(), launched)
    return None


def text_near(lines: Sequence[Line], at: int) -> str:
    def nearest(side: Iterable[Line]) -> Iterable[str]:
        gists: dict[str, str] = {}
        for line in side:
            gists.setdefault(line.gist, line.message)
            if len(gists) > NEAR_LINES:
                break
        return gists.values()

    return "\n".join([*nearest(reversed(lines[:at])), *nearest(lines[at:])])


def _filled(signature: Signature, groups: dict[str, str], launched: Launched) -> Cause:
    if number := groups.get("signal"):
        how, remedy = explain_signal(int(number))
        return Cause(signature.code, signature.kind, f"one of its child processes {how}", remedy)
    engine = signature.engine or launched.engine
    texts = (signature.cause, signature.remedy_for(engine))
    cause, remedy = (Template(text).safe_substitute(groups) for text in texts)
    if engine and not launched.is_planned:  # its reader has a script, and no topology
        for limit, target in engine_for(engine, None).limits.items():
            remedy = remedy.replace(f"limits.{limit}", str(target.key))
    return Cause(signature.code, signature.kind, cause, remedy)


_CRASHES = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGTRAP", "SIGSYS")


class Death(NamedTuple):
    how: str  # It follows the name of the process, as in "was killed by SIGKILL".
    remedy: str


def explain_signal(number: int) -> Death:
    """Explains the signal with this number. Only what the signal itself proves is named."""
    name = _name_of(number)
    if name == "SIGKILL":
        return Death(
            "was killed by SIGKILL, from the host's out-of-memory killer or a person's kill -9",
            "See `dmesg` there. Under SLURM or in a container, check the memory limit.",
        )
    if name in _CRASHES:
        return Death(
            f"crashed in compiled code, with {name}",
            "Set PYTHONFAULTHANDLER=1 in env to log where, and see `dmesg` there for GPU faults.",
        )
    if name == "SIGBUS":
        return Death(
            "was killed by SIGBUS",
            "A full /dev/shm does that, and so does a mapped file that was cut short. See `df`.",
        )
    if name == "SIGILL":
        return Death(
            "was killed by SIGILL",
            "Check that the engine and its kernels were built for that host's CPU.",
        )
    return Death(
        f"was killed by {name}",
        "Check who or what else sends signals on that host, and the job's limits.",
    )


def _name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
