"""Runs lm-eval or aiperf on this machine, in such a way that they never outlive orch."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from orchestrator.spec.diagnostics import InputError

POLL_SECONDS = 0.25
# This script runs its arguments, and kills its own process group when its stdin closes. Only orch
# holds the other end of that pipe, so it closes however orch ends, even by SIGKILL.
_TETHERED = 'exec 3<&0; (read -r line <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def find_program(module: str, requirement: str) -> list[str]:
    """Return the command that runs a Python program, from orch's own environment or from PATH.

    If the program is in neither, raise InputError with the advice to install `requirement`.
    """
    if importlib.util.find_spec(module):
        return [sys.executable, "-P", "-m", module]
    program = shutil.which(module)
    if not program:
        remedy = (
            f"Install it with `pip install '{requirement}'`, or put the program {module} on PATH."
        )
        name = module.replace("_", "-")
        raise InputError.of(f"no-{name}", f"{name} is not installed", remedy)
    prefix = Path(program).resolve().parents[1]
    is_in_venv = (prefix / "pyvenv.cfg").exists()
    return [f"{prefix}/bin/python", "-m", module] if is_in_venv else [program]


def run_tethered(
    command: Sequence[str],
    env: Mapping[str, str],
    output: IO[bytes],
    should_continue: Callable[[], bool],
) -> int:
    """Run a command and return its exit status.

    The command and its children are killed as soon as `should_continue` returns False or orch dies.
    """
    with subprocess.Popen(
        ["sh", "-c", _TETHERED, "sh", *command],
        env={**os.environ, **env},
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    ) as process:
        while process.poll() is None and should_continue():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
    return process.returncode
