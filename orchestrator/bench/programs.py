"""Runs lm-eval or aiperf beside the controller, such that they never outlive it."""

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
# Its process group dies when the controller's end of this pipe closes, however that happens.
_TETHERED = 'exec 3<&0; (read -r line <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def find_program(module: str, requirement: str) -> list[str]:
    """Looks in orch's own environment, and then on PATH."""
    if importlib.util.find_spec(module):
        return [sys.executable, "-P", "-m", module]
    if not (program := shutil.which(module)):
        remedy = f"Install it with `pip install '{requirement}'`, or put its {module} on PATH."
        name = module.replace("_", "-")
        raise InputError.of(f"no-{name}", f"{name} is not installed", remedy)
    home = Path(program).resolve().parents[1]
    return [f"{home}/bin/python", "-m", module] if (home / "pyvenv.cfg").exists() else [program]


def run_tethered(
    command: Sequence[str],
    env: Mapping[str, str],
    output: IO[bytes] | int,
    carry_on: Callable[[], bool],
) -> int:
    """Gives the command's exit status. It is killed as soon as `carry_on` gives False."""
    with subprocess.Popen(
        ["sh", "-c", _TETHERED, "sh", *command],
        env={**os.environ, **env},
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    ) as process:
        while process.poll() is None and carry_on():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
    return process.returncode
