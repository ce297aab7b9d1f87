"""Says what it means that a process was killed by a signal."""

import signal
from typing import NamedTuple

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGTRAP", "SIGSYS")


class Death(NamedTuple):
    how: str  # It follows the name of the process, as in "was killed by SIGKILL".
    remedy: str


def death_by(number: int) -> Death:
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
