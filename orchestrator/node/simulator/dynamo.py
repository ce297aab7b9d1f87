"""Dynamo in a rehearsal: its real front end, and its mocker in the place of each engine.

The installed Dynamo may be of another release than the topology's, and needs no model.
"""

import asyncio
import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from orchestrator.node.simulator import sglang, trtllm, vllm
from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.process import Ranks, die, load_weights, log, parse, run, warm_up

_FLAGS: dict[str, str | int | None] = dict.fromkeys(
    ("model", "model-path", "model-name", "served-model-name", "disaggregation-mode")
)
# A rehearsal should be quick, and have room for the sweep that a real worker is sized for.
_ROOMY = ("--speedup-ratio=10", "--num-gpu-blocks-override=100000", "--max-num-seqs=8192")
_PLACING_WORDS = 4  # Every release takes its address and port.
_MISSING = """\
Dynamo is not installed for {own} or for {named}.
Run `{own} -m pip install ai-dynamo`.
Or name a Python that has it: first on PATH, or as python in the cluster file.
In a clone, scripts/install-dynamo makes one in .venv-dynamo/bin."""


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Takes the model's folder and a command. Given only its interpreter, it looks for Dynamo."""
    folder, python = argv[0], _interpreter(argv[1])
    if not argv[2:]:
        return
    module, flags, env = argv[3], argv[4:], {**env, "HF_HUB_OFFLINE": "1"}
    if module == "dynamo.frontend":
        os.execvpe(python, [python, "-m", module, *_known(python, module, flags)], env)
    behaviour, ranks, serves = Behaviour.from_env(env), Ranks(), "DYN_SYSTEM_PORT" in env
    if module == "dynamo.trtllm":
        serves = trtllm.is_first_rank(env)
    elif module != "dynamo.mocker":
        ranks = (sglang if module == "dynamo.sglang" else vllm).ranks_of(flags)

    async def serve() -> None:
        await load_weights(behaviour, "torch.OutOfMemoryError: CUDA out of memory.")
        await warm_up(behaviour)
        if serves:
            own = _mocker_flags(flags, folder, is_mocker=module == "dynamo.mocker")
            mocker = await asyncio.create_subprocess_exec(
                python, "-m", "dynamo.mocker", *own, env=env
            )
            if status := await mocker.wait():
                die(f"Dynamo's mocker ended with status {status}")
            os._exit(0)

    run(serve, behaviour, ranks, "info")


def _interpreter(named: str) -> str:
    if importlib.util.find_spec("dynamo"):
        return sys.executable
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([named, "-c", "import dynamo._core"], check=True, capture_output=True)
        return named
    sys.exit(_MISSING.format(own=sys.executable, named=named))


def _known(python: str, module: str, words: Sequence[str]) -> list[str]:
    """Leaves out the flags that the installed release does not have."""
    if len(words) <= _PLACING_WORDS:
        return list(words)
    usage = subprocess.run([python, "-m", module, "--help"], capture_output=True, text=True).stdout
    kept, is_known = [], True
    for word in words:
        if word.startswith("--") and not (is_known := word.partition("=")[0] in usage):
            print(
                f"The installed Dynamo has no {word}, so the rehearsal leaves it out.", flush=True
            )
        kept += [word] * is_known
    return kept


def _mocker_flags(flags: Sequence[str], folder: str, *, is_mocker: bool) -> list[str]:
    given = parse(flags, _FLAGS)
    name = given.served_model_name or given.model_name or given.model_path or given.model
    legacy = (role for role in ("prefill", "decode") if f"--is-{role}-worker" in flags)
    role = given.disaggregation_mode or next(legacy, None)
    own = [*flags] if is_mocker else [*_ROOMY, *([f"--disaggregation-mode={role}"] if role else [])]
    log.warning("Dynamo's mocker answers in its place, with random text.")
    return [*own, f"--model-path={folder}", f"--model-name={name}"]
