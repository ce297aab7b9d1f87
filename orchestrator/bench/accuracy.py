"""Measures a deployment's accuracy with lm-eval, and reads the score from lm-eval's results."""

import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.adapters.failures.log import plain_lines, quote_lines
from orchestrator.bench.programs import find_program, run_tethered
from orchestrator.bench.record import record_run
from orchestrator.bench.server import Server, watch_deployment
from orchestrator.deploy.live import LiveDeployment
from orchestrator.progress.events import Progress
from orchestrator.progress.reporter import Show
from orchestrator.results import Accuracy
from orchestrator.results.store.files import write_file
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, RunError
from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.secrets import mask
from orchestrator.spec.schema.sweep import Eval
from orchestrator.spec.secrets.recognition import distinctive_secrets

MAX_ANSWER_TOKENS = 16384
PROMPT_TOKENS = 4096  # The part of the context that is kept for the question.
REQUEST_SECONDS = 1800
_CONSOLE_FILE = "console.log"  # This file receives all that lm-eval prints.
_PROGRESS_BAR = re.compile(rb"Requesting API:[^\r\n]*?(\d+)/(\d+) ")
_PROGRESS_BYTES = 4096  # The progress bar is looked for in this much of the end of the output.
_QUOTED_LINES = 8

_Results = Mapping[str, Any]  # The content of lm-eval's results file.


def lm_eval_command(settings: Eval) -> list[str]:
    """Return the command that runs lm-eval. Raise InputError if it or the task file is missing."""
    if _is_task_file(settings.task) and not Path(settings.task).is_file():
        remedy = "Give the path of an lm-eval task's YAML file, or the name of one of its tasks."
        raise InputError.of(
            "bad-value", f"{settings.task} is not a file", remedy, Origin("eval.task")
        )
    return find_program("lm_eval", "lm-eval[api]")


def refuse_benchmark_only(plan: Plan) -> None:
    """Raise InputError if the plan has a setting that trades correct text for benchmark speed."""
    if plan.benchmark_only:
        raise InputError.of(
            "benchmark-only",
            f"{plan.name} runs with {' and '.join(plan.benchmark_only)}, so its generated text is "
            "meaningless",
            "Run `orch up` with --set mode=accuracy, or `orch run --eval`, which evaluates a "
            "launch in accuracy mode before it benchmarks.",
        )


def evaluate(
    live: LiveDeployment,
    settings: Eval,
    concurrency: int,
    folder: RunFolder,
    *,
    recorded_as: LiveDeployment | None = None,
) -> Accuracy:
    """Run lm-eval against a running deployment, and return the score for the caller to store.

    The folder gets lm-eval's own files and the run's record. That record describes `recorded_as`
    if it is given, for a run that will go on to benchmark another launch than this one.
    """
    with live.store.traffic_lock(live.record.key, "eval"):
        live.require_serving()
        recorded = recorded_as or live
        record_run(recorded, recorded.plan.sweep, folder)
        with watch_deployment(live) as server, live.reporter.steps() as show:
            results = _run_lm_eval(server, settings, concurrency, folder, show)
    return replace(read_score(results, settings, concurrency), simulated=server.simulated)


def _run_lm_eval(
    server: Server, settings: Eval, concurrency: int, folder: RunFolder, show: Show
) -> _Results:
    """Run lm-eval and return the content of its results file. Stop it if a worker is lost."""
    server.require_reachable("lm-eval")
    output = folder.unused_path("lm-eval").absolute()
    config = output / "config.json"
    write_file(config, json.dumps(_lm_eval_config(server, settings, concurrency, output)).encode())
    command = [*lm_eval_command(settings), "run", "--config", str(config)]
    console = output / _CONSOLE_FILE
    status = _run_with_progress(command, server, console, show)
    if server.losses():
        stopped = Diagnostic("note", "eval-stopped", "the evaluation was stopped")
        raise RunError(*server.diagnose(), stopped)
    files = sorted(output.glob("**/results_*.json"))
    if status or not files:
        message = f"lm-eval failed with exit status {status}"
        lines = [line for line in plain_lines(console.read_text(errors="replace")) if line]
        remedy = f"{quote_lines(lines[-_QUOTED_LINES:])}\nlm-eval's whole output is in {console}"
        raise RunError.of("lm-eval", message, remedy.lstrip())
    results: _Results = json.loads(files[-1].read_bytes())
    return results


def _run_with_progress(command: list[str], server: Server, console: Path, show: Show) -> int:
    """Run lm-eval and return its exit status. Save its output in `console`, with secrets masked."""
    env = {"OPENAI_API_KEY": server.api_key or "EMPTY"}
    with tempfile.TemporaryFile() as log:

        def should_continue() -> bool:
            start = max(os.fstat(log.fileno()).st_size - _PROGRESS_BYTES, 0)
            counts = _PROGRESS_BAR.findall(os.pread(log.fileno(), _PROGRESS_BYTES, start))
            done, total = map(int, counts[-1]) if counts else (0, 0)
            show(Progress("measuring accuracy with lm-eval", done, total))
            return not server.losses()

        try:
            return run_tethered(command, env, log, should_continue)
        finally:
            log.seek(0)
            write_file(console, mask(log.read(), distinctive_secrets(server.secrets)))


def _is_task_file(task: str) -> bool:
    return task.endswith((".yaml", ".yml"))


def _lm_eval_config(
    server: Server, settings: Eval, concurrency: int, output: Path
) -> dict[str, Any]:
    task = os.path.abspath(settings.task) if _is_task_file(settings.task) else settings.task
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
        "tasks": [task],
        "apply_chat_template": True,
        "gen_kwargs": _generation_settings(settings, server.context_length),
        "limit": settings.limit,
        "log_samples": True,
        "output_path": str(output),
    }


def _generation_settings(settings: Eval, context_length: int | None) -> dict[str, Any]:
    """Return lm-eval's `gen_kwargs`. A task file keeps its own, unless eval.max_tokens is set."""
    if _is_task_file(settings.task) and not settings.max_tokens:
        return {}
    max_tokens = settings.max_tokens or _longest_answer(context_length)
    generation: dict[str, Any] = {"max_gen_toks": max_tokens}
    if settings.task == "gsm8k":
        # The task also stops at "Question:", which a reasoning model writes while it thinks.
        generation["until"] = ["</s>", "<|im_end|>"]
    return generation


def _longest_answer(context_length: int | None) -> int:
    """Return an accuracy test's max_tokens, which leaves room in the context for the prompt."""
    if not context_length:
        return MAX_ANSWER_TOKENS
    if context_length <= PROMPT_TOKENS:
        return context_length // 2
    return min(context_length - PROMPT_TOKENS, MAX_ANSWER_TOKENS)


# ---- Reading the score


class _Score(NamedTuple):
    value: float
    stderr: float | None


def read_score(output: _Results, settings: Eval, concurrency: int) -> Accuracy:
    """Read the overall score from lm-eval's results, and judge it against the threshold."""
    subtasks = output.get("group_subtasks", {})
    children = {child for names in subtasks.values() for child in names}
    roots = [name for name in output["results"] if name not in children]
    tasks = [name for name in output["results"] if not subtasks.get(name)]
    counts = output.get("n-samples", {})
    sample_counts = {task: counts.get(task, {}).get("effective") for task in tasks}

    # A tag has several roots, and a group has a score of its own only if it says how to aggregate.
    name = roots[0] if len(roots) == 1 else settings.task
    root_scores = _scores_in(output["results"][name]) if len(roots) == 1 else {}
    scores = root_scores or _mean_scores(output, sample_counts)

    # A chat model seldom keeps to the strict format, and the threshold is about what it knows.
    by_preference = sorted(scores, key=lambda metric: "flexible" not in metric)
    metric = next((metric for metric in by_preference if (settings.metric or "") in metric), None)
    if metric is None:
        message = f'lm-eval reported no "{settings.metric or "score"}" for all of {name}'
        remedy = f"Set eval.metric to one of: {', '.join(scores)}."
        raise RunError.of("lm-eval", message, remedy if scores else "Evaluate one task at a time.")

    directions = output.get("higher_is_better", {}).get(tasks[0], {})
    higher_is_better = directions.get(metric.partition(",")[0]) is not False
    score = scores[metric]
    if settings.threshold is None:
        passed = True
    elif higher_is_better:
        passed = score.value >= settings.threshold
    else:
        passed = score.value <= settings.threshold
    samples = sum(sample_counts.values()) if all(sample_counts.values()) else None
    return Accuracy(
        task=name,
        metric=metric,
        score=score.value,
        stderr=score.stderr,
        higher_is_better=higher_is_better,
        threshold=settings.threshold,
        passed=passed,
        concurrency=min(concurrency, samples or concurrency),
        peak_concurrency=concurrency,
        samples=samples,
        scores={key: score.value for key, score in scores.items()},
        lm_eval=output.get("lm_eval_version"),
    )


def _scores_in(row: Mapping[str, Any]) -> dict[str, _Score]:
    """Return the scores in one task's results, by their keys, which are "METRIC,FILTER"."""
    scores = {}
    for key, value in row.items():
        metric, comma, filter_name = key.partition(",")
        if comma and not metric.endswith("_stderr") and _is_number(value):
            stderr = row.get(f"{metric}_stderr,{filter_name}")  # lm-eval may write "N/A" here.
            scores[key] = _Score(value, stderr if _is_number(stderr) else None)
    return scores


def _mean_scores(output: _Results, sample_counts: Mapping[str, int | None]) -> dict[str, _Score]:
    """Average each score that all the tasks have, weighted by samples as lm-eval's groups do."""
    by_task = {task: _scores_in(output["results"][task]) for task in sample_counts}
    total = sum(count or 1 for count in sample_counts.values())
    weights = {task: (count or 1) / total for task, count in sample_counts.items()}
    means = {}
    for key in next(iter(by_task.values())):
        if not all(key in scores for scores in by_task.values()):
            continue
        parts = [(weight, by_task[task][key]) for task, weight in weights.items()]
        errors = [weight * score.stderr for weight, score in parts if score.stderr is not None]
        means[key] = _Score(
            sum(weight * score.value for weight, score in parts),
            math.hypot(*errors) if len(errors) == len(parts) else None,
        )
    return means


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
