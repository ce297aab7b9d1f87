"""Reads the score of a task, or of a group of tasks, from lm-eval's results file."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.results import Accuracy
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.schema.sweep import Eval

_Output = Mapping[str, Any]


class _Score(NamedTuple):
    value: float
    stderr: float | None


def accuracy_in(output: _Output, settings: Eval, concurrency: int) -> Accuracy:
    """Return the score of all that was evaluated, judged against the threshold."""
    subtasks = output.get("group_subtasks", {})
    children = {child for names in subtasks.values() for child in names}
    roots = [name for name in output["results"] if name not in children]
    tasks = [name for name in output["results"] if not subtasks.get(name)]
    counts = output.get("n-samples", {})
    sizes = {task: counts.get(task, {}).get("effective") for task in tasks}

    # A tag has several roots, and a group has a score of its own only if it says how to aggregate.
    name = roots[0] if len(roots) == 1 else settings.task
    own_scores = _scores_in(output["results"][name]) if len(roots) == 1 else {}
    scores = own_scores or _mean_scores(output, sizes)

    # A chat model seldom keeps to the strict format, and the threshold is about what it knows.
    by_preference = sorted(scores, key=lambda metric: "flexible" not in metric)
    metric = next((metric for metric in by_preference if (settings.metric or "") in metric), None)
    if metric is None:
        message = f'lm-eval reported no "{settings.metric or "score"}" for all of {name}'
        remedy = f"Set eval.metric to one of: {', '.join(scores)}."
        raise RunError.of("lm-eval", message, remedy if scores else "Evaluate one task at a time.")

    directions = output.get("higher_is_better", {}).get(tasks[0], {})
    higher_is_better = directions.get(metric.partition(",")[0]) is not False
    score, threshold = scores[metric], settings.threshold
    passed = threshold is None or (
        score.value >= threshold if higher_is_better else score.value <= threshold
    )
    samples = sum(sizes.values()) if all(sizes.values()) else None
    return Accuracy(
        task=name,
        metric=metric,
        score=score.value,
        stderr=score.stderr,
        higher_is_better=higher_is_better,
        threshold=threshold,
        passed=passed,
        concurrency=min(concurrency, samples or concurrency),
        peak_concurrency=concurrency,
        samples=samples,
        scores={key: score.value for key, score in scores.items()},
        lm_eval=output.get("lm_eval_version"),
    )


def _scores_in(row: Mapping[str, Any]) -> dict[str, _Score]:
    """Read a row's scores. A key is "METRIC,FILTER", and its error is "METRIC_stderr,FILTER"."""
    scores = {}
    for key, value in row.items():
        metric, comma, filter_name = key.partition(",")
        if comma and not metric.endswith("_stderr") and _is_number(value):
            stderr = row.get(f"{metric}_stderr,{filter_name}")  # It may be "N/A".
            scores[key] = _Score(value, stderr if _is_number(stderr) else None)
    return scores


def _mean_scores(output: _Output, sizes: Mapping[str, int | None]) -> dict[str, _Score]:
    """Average each score that all the tasks have, weighted by samples as lm-eval's groups do."""
    by_task = {task: _scores_in(output["results"][task]) for task in sizes}
    total = sum(size or 1 for size in sizes.values())
    means = {}
    for key in next(iter(by_task.values())):
        if not all(key in scores for scores in by_task.values()):
            continue
        parts = [((size or 1) / total, by_task[task][key]) for task, size in sizes.items()]
        errors = [weight * score.stderr for weight, score in parts if score.stderr is not None]
        means[key] = _Score(
            sum(weight * score.value for weight, score in parts),
            math.hypot(*errors) if len(errors) == len(parts) else None,
        )
    return means


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
