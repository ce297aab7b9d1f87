"""Which trials that a search could not make count as holes in its answer."""

import math
from dataclasses import replace

import pytest

from orchestrator.campaign.tuning.account import missing_trials
from orchestrator.campaign.tuning.space import (
    Layout,
    LayoutResult,
    LayoutShape,
    SearchSpace,
    WorkerShape,
)
from orchestrator.results.schema.records import Setback
from orchestrator.spec.schema.sweep import Sweep
from tests.support.queues import Speeds, tuned

PLAIN, OTHER = (
    LayoutShape(
        (name,), (WorkerShape("prefill", "p", 1, 1), WorkerShape("decode", name, 1, 1)), 4, 10_000
    )
    for name in ("plain", "other")
)
SPACE = SearchSpace([PLAIN], 3, math.inf, Sweep(slo="ttft:1500,tpot:17").slo)
SLOW_PREFILL = Speeds(0.3, 0.01, 0.0002)  # With three GPUs, 2P1D is the best.


def failed(family, *workers):
    return LayoutResult(Layout(family, workers), [], [Setback(None, "no route")] * 2)


@pytest.fixture(scope="module")
def smallest():
    """The trials of a search that had room only for 1P1D."""
    return tuned(replace(SPACE, host_gpus=2), lambda _: SLOW_PREFILL)


def test_a_promising_layout_is_a_hole_if_it_failed_or_had_no_hosts(smallest):
    trials = [*smallest, failed(PLAIN, 2, 1)]
    assert missing_trials(SPACE, math.inf, trials, ()) == {"plain/2P1D": "no route"}
    assert list(missing_trials(SPACE, 2, smallest, ())) == ["plain/2P1D"]


def test_a_failed_layout_that_could_not_have_won_is_no_hole(smallest):
    trials = [*smallest, failed(PLAIN, 1, 2)]
    assert "plain/1P2D" not in missing_trials(replace(SPACE, max_gpus=2), math.inf, trials, ())


def test_a_shape_that_never_ran_is_a_hole_only_if_the_cluster_was_at_fault(smallest):
    space, lost = replace(SPACE, shapes=[PLAIN, OTHER], max_gpus=2), failed(OTHER, 1, 1)
    assert missing_trials(space, math.inf, [*smallest, lost], ()) == {}
    assert list(missing_trials(space, math.inf, [*smallest, lost], [lost.layout])) == ["other/1P1D"]
