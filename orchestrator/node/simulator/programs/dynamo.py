"""Dynamo in a simulation: its real front end, and its own mocker in place of each engine.

The installed Dynamo may be of another release than the topology's, and needs no model.
"""

import asyncio
import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from orchestrator.node.simulator.faults import Behaviour, log
from orchestrator.node.simulator.process import (
    Flags,
    Rendezvous,
    die,
    load_weights,
    parse_flags,
    run_engine,
    warm_up,
)
from orchestrator.node.simulator.programs import sglang, trtllm, vllm

_FLAGS: Flags = dict.fromkeys(
    ("model", "model-path", "model-name", "served-model-name", "disaggregation-mode")
)
# With these a mocker is quick, and can hold any sweep that a real worker is sized for.
_MOCKER_FLAGS = ("--speedup-ratio=10", "--num-gpu-blocks-override=100000", "--max-num-seqs=8192")
# A front end's first arguments are its address and port, which every release accepts.
_ADDRESS_ARGUMENTS = 4
_NOT_INSTALLED = """\
Dynamo is not installed for {own} or for {named}.
Run `{own} -m pip install ai-dynamo`.
Or name a Python that has it: first on PATH, or as python in the cluster file.
In a clone, scripts/install-dynamo makes one in .venv-dynamo/bin."""


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Simulate one Dynamo process. `argv` is the model's folder, then `PYTHON -m MODULE FLAGS...`.

    If nothing follows PYTHON, only check that Dynamo is installed.
    """
    model_folder, named_python, *command = argv
    python = _python_with_dynamo(named_python)
    if not command:
        return
    _, module, *flags = command
    env = {**env, "HF_HUB_OFFLINE": "1"}
    if module == "dynamo.frontend":
        os.execvpe(python, [python, "-m", module, *_supported_flags(python, module, flags)], env)
    behaviour = Behaviour.from_env(env)
    # Of a worker's processes, only the one that takes requests runs a mocker.
    runs_mocker = (
        trtllm.is_first_rank(env) if module == "dynamo.trtllm" else "DYN_SYSTEM_PORT" in env
    )

    async def serve() -> None:
        await load_weights(behaviour, "torch.OutOfMemoryError: CUDA out of memory.")
        await warm_up(behaviour)
        if runs_mocker:
            log.warning("Dynamo's mocker answers in its place, with random text.")
            arguments = _mocker_arguments(flags, model_folder, is_mocker=module == "dynamo.mocker")
            mocker = await asyncio.create_subprocess_exec(
                python, "-m", "dynamo.mocker", *arguments, env=env
            )
            if status := await mocker.wait():
                die(f"Dynamo's mocker ended with status {status}")
            os._exit(0)

    run_engine(serve, behaviour, _rendezvous_of(module, flags))


def _rendezvous_of(module: str, flags: Sequence[str]) -> Rendezvous:
    if module in ("dynamo.trtllm", "dynamo.mocker"):
        return Rendezvous()
    engine = sglang if module == "dynamo.sglang" else vllm
    rendezvous: Rendezvous = engine.rendezvous_of(flags)
    return rendezvous


def _python_with_dynamo(named: str) -> str:
    """Return our own interpreter if it has Dynamo, or else the named one. Exit if neither does."""
    if importlib.util.find_spec("dynamo"):
        return sys.executable
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([named, "-c", "import dynamo._core"], check=True, capture_output=True)
        return named
    sys.exit(_NOT_INSTALLED.format(own=sys.executable, named=named))


def _supported_flags(python: str, module: str, words: Sequence[str]) -> list[str]:
    """Return a command's arguments without the flags that the installed Dynamo does not have."""
    if len(words) <= _ADDRESS_ARGUMENTS:
        return list(words)
    usage = subprocess.run([python, "-m", module, "--help"], capture_output=True, text=True).stdout
    kept = []
    is_supported = True  # A flag's values are kept or dropped with the flag.
    for word in words:
        if word.startswith("--"):
            is_supported = word.partition("=")[0] in usage
            if not is_supported:
                notice = f"The installed Dynamo has no {word}, so the simulation leaves it out."
                print(notice, flush=True)
        if is_supported:
            kept.append(word)
    return kept


def _mocker_arguments(flags: Sequence[str], model_folder: str, *, is_mocker: bool) -> list[str]:
    """Turn a worker's flags into arguments for the mocker, Dynamo's mock engine that replaces it.

    `is_mocker` says that the planned worker is a mocker already, whose flags are then all kept.
    """
    values = parse_flags(flags, _FLAGS)
    name = values.served_model_name or values.model_name or values.model_path or values.model
    model = [f"--model-path={model_folder}", f"--model-name={name}"]
    if is_mocker:
        return [*flags, *model]
    # Older releases name the role with --is-prefill-worker or --is-decode-worker.
    older_roles = (role for role in ("prefill", "decode") if f"--is-{role}-worker" in flags)
    role = values.disaggregation_mode or next(older_roles, None)
    mode = [f"--disaggregation-mode={role}"] if role else []
    return [*_MOCKER_FLAGS, *mode, *model]
