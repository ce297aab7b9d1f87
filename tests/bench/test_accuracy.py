"""Scores from lm-eval's results file, in the shapes that lm-eval 0.4.13 writes."""

import pytest

from orchestrator.bench.accuracy import read_score
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.schema.sweep import Eval


def row(score, stderr, metric="exact_match"):
    return {"alias": "x", "sample_len": 4, f"{metric},none": score, f"{metric}_stderr,none": stderr}


def output(groups=None, **results):
    sizes = {"first": {"effective": 4}, "second": {"effective": 12}}
    return {"results": results, "group_subtasks": groups or {}, "n-samples": sizes}


TWO_TASKS = {"first": row(1.0, 0.0), "second": row(0.25, 0.12)}


def test_a_task_keeps_its_standard_error():
    accuracy = read_score(output(second=row(0.25, 0.12)), Eval(), 32)
    assert (accuracy.task, accuracy.score, accuracy.stderr) == ("second", 0.25, 0.12)
    assert read_score(output(second=row(0.25, "N/A")), Eval(), 32).stderr is None


def test_a_group_is_judged_by_its_own_score_and_not_by_its_first_task():
    groups = {"all": ["inner", "second"], "inner": ["first"]}
    results = output(groups, **TWO_TASKS, inner=row(1.0, 0.0), all=row(0.625, 0.06))
    accuracy = read_score(results, Eval(threshold=0.8), 32)
    assert (accuracy.task, accuracy.score, accuracy.samples) == ("all", 0.625, 16)
    assert not accuracy.passed


@pytest.mark.parametrize("kind", ["group", "tag"])
def test_tasks_with_no_common_score_are_averaged_over_their_samples(kind):
    results = output(**TWO_TASKS)
    if kind == "group":
        results = output({"all": ["first", "second"]}, **TWO_TASKS, all={"alias": "all"})
    accuracy = read_score(results, Eval(task="all"), 32)
    assert (accuracy.task, accuracy.score) == ("all", 7 / 16)
    assert accuracy.stderr == pytest.approx(0.09)


def test_tasks_that_share_no_metric_are_refused():
    results = output(first=row(1.0, 0.0), second=row(30.0, 1.0, "bleu"))
    with pytest.raises(RunError, match="one task at a time"):
        read_score(results, Eval(task="mixed"), 32)


def test_a_threshold_is_a_ceiling_where_lower_is_better():
    results = output(first=row(0.2, 0.01, "ter")) | {"higher_is_better": {"first": {"ter": False}}}
    assert read_score(results, Eval(threshold=0.3), 32).passed
    assert not read_score(results, Eval(threshold=0.1), 32).passed
