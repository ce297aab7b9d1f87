"""Accuracy, through lm-eval."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.bench.lm_eval_results import accuracy_in
from orchestrator.bench.programs import find_program, run_tethered
from orchestrator.bench.server import Server
from orchestrator.progress.tasks import CancelToken
from orchestrator.results import Accuracy
from orchestrator.results.store.files import write_file
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, RunError
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.sweep import Eval

LONGEST_ANSWER = 16384
PROMPT_ROOM = 4096
REQUEST_SECONDS = 1800
_STDERR = 2


def lm_eval_command(settings: Eval) -> list[str]:
    """Returns the command for lm-eval. Raises InputError if it or the task's file is missing."""
    if _is_file_name(settings.task) and not Path(settings.task).is_file():
        remedy = "Give the path of an lm-eval task's YAML file, or the name of one of its tasks."
        raise InputError.of("bad-value", f"{settings.task} is no file", remedy, Origin("eval.task"))
    return find_program("lm_eval", "lm-eval[api]")


def refuse_benchmark_only(plan: Plan) -> None:
    if plan.benchmark_only:
        raise InputError.of(
            "benchmark-only",
            f"{plan.name} runs with {' and '.join(plan.benchmark_only)}, so its text means nothing",
            "Run `orch up` with --set mode=accuracy, or `orch run --eval`, which launches both.",
        )


def evaluate(
    server: Server, settings: Eval, concurrency: int, folder: RunFolder, cancel: CancelToken
) -> Accuracy:
    def carry_on() -> bool:
        cancel.raise_if_cancelled()
        return not server.lost()

    server.require_reachable("lm-eval")
    work = folder.unused_path("lm-eval").absolute()
    write_file(
        work / "config.json", json.dumps(_config(server, settings, concurrency, work)).encode()
    )
    command = [*lm_eval_command(settings), "run", "--config", str(work / "config.json")]
    env = {"OPENAI_API_KEY": server.api_key or "EMPTY"}
    # Its progress and its table go to the terminal, and stdout stays free for --json.
    status = run_tethered(command, env, _STDERR, carry_on)
    if server.lost():
        stopped = Diagnostic("note", "eval-stopped", "the evaluation was stopped")
        raise RunError(*server.explain(), stopped)
    results = sorted(work.glob("**/results_*.json"))
    if status or not results:
        message = f"lm-eval failed with exit status {status}"
        remedy = "Its messages are above. Its own tasks need to download their data."
        raise RunError.of("lm-eval", message, remedy)
    accuracy = accuracy_in(json.loads(results[-1].read_bytes()), settings, concurrency)
    return replace(accuracy, simulated=server.simulated)


def _is_file_name(task: str) -> bool:
    return task.endswith((".yaml", ".yml"))


def _config(server: Server, settings: Eval, concurrency: int, work: Path) -> dict[str, Any]:
    context = server.plan and server.plan.context_length
    room = (
        (context - PROMPT_ROOM if context > PROMPT_ROOM else context // 2) if context else 1 << 30
    )
    generation: dict[str, Any] = {"max_gen_toks": settings.max_tokens or min(LONGEST_ANSWER, room)}
    if settings.task == "gsm8k":
        # The task also stops at "Question:", which a reasoning model writes while it thinks.
        generation["until"] = ["</s>", "<|im_end|>"]
    return {
        "model": "local-chat-completions",
        "model_args": {
            "model": server.model,
            "base_url": f"{server.url}/v1/chat/completions",
            "num_concurrent": concurrency,
            "max_retries": 5,
            "timeout": REQUEST_SECONDS,
            "tokenized_requests": False,
        },
        "tasks": [
            os.path.abspath(settings.task) if _is_file_name(settings.task) else settings.task
        ],
        "apply_chat_template": True,
        # A task's YAML file keeps its own generation settings, unless eval.max_tokens is set.
        "gen_kwargs": {}
        if _is_file_name(settings.task) and not settings.max_tokens
        else generation,
        "limit": settings.limit,
        "log_samples": True,
        "output_path": str(work),
    }
