import math

import pytest

from orchestrator.campaign.strategy import Failure, Outcome
from orchestrator.campaign.tuning.space import Layout, LayoutShape, SearchSpace, WorkerShape
from orchestrator.campaign.tuning.strategy import TuneStrategy
from orchestrator.results.schema.point import Slot
from orchestrator.spec.diagnostics import InputError, RunError
from tests.support.runs import point_with

SHAPE = LayoutShape((), (WorkerShape("server", "s", 1, 1),), 4, 100)
SPACE = SearchSpace([SHAPE], 1, math.inf, None)


def begun(earlier=()):
    strategy = TuneStrategy(SPACE, lambda layout, concurrency: None, earlier)
    (trial,) = strategy.next_round()
    strategy.begin(trial)
    return strategy, trial


@pytest.mark.parametrize(
    ("error", "launches", "blames_the_cluster"),
    [
        (RunError.of("process-exited", "decode-0 died"), 2, False),
        (RunError.of("unreachable", "no route"), 2, True),
        (InputError.of("bad-value", "no such dtype"), 1, False),
        (InputError.of("too-few-hosts", "it needs 3"), 1, True),
    ],
)
def test_a_failed_launch_is_tried_again_unless_its_input_is_wrong(
    error, launches, blames_the_cluster
):
    strategy, trial = begun()
    for _ in range(launches):
        assert strategy.next_slot(trial)
        strategy.record_outcome(trial, Outcome(failure=Failure.from_error(error)))
    assert (strategy.next_slot(trial), strategy.next_round()) == (None, [])
    assert bool(strategy.failed_by_cluster) == blames_the_cluster


def test_a_resumed_search_gives_a_failed_layout_another_chance():
    strategy, trial = begun()
    strategy.record_outcome(trial, Outcome(model_loads=1, failure=Failure("no", is_permanent=True)))
    resumed, trial = begun([(Layout(SHAPE, (1,)), strategy.trial_records[0], [])])
    assert (resumed.next_slot(trial), resumed.trial_records[0].loads) == (Slot(4, 0, 1), 1)


def test_a_point_that_is_measured_again_replaces_the_invalid_one():
    strategy, trial = begun()
    strategy.record_point(trial, point_with(max_concurrency=4, verdict="invalid"))
    assert strategy.next_slot(trial) == Slot(4, 0, 1)
    strategy.record_point(trial, point_with(max_concurrency=4, total_token_throughput=100))
    assert [point.verdict for point in strategy.results[0].points] == ["valid"]
    assert strategy.next_slot(trial) == Slot(8, 0, 1)
