"""The search, against a deployment that is simulated event by event."""

import itertools
import math
from dataclasses import replace

import pytest

from orchestrator.campaign.tuning.account import account_of
from orchestrator.campaign.tuning.choice import LayoutChooser
from orchestrator.campaign.tuning.concurrency import ConcurrencySearch
from orchestrator.campaign.tuning.space import (
    Layout,
    LayoutResult,
    LayoutShape,
    SearchSpace,
    WorkerShape,
    best_throughput,
)
from orchestrator.results.load_level import LoadLevel
from orchestrator.results.schema.point import Slot
from orchestrator.results.schema.records import Setback
from orchestrator.spec.schema.sweep import Sweep
from tests.support.queues import Speeds, simulate, tuned
from tests.support.runs import point_with


def family(*entry, prefill="p", decode="d", ceiling=10_000):
    return LayoutShape(
        entry,
        (WorkerShape("prefill", prefill, 1, 1), WorkerShape("decode", decode, 1, 1)),
        4,
        ceiling,
    )


def space_of(*families, slo="ttft:1500,tpot:17", gpus=6):
    return SearchSpace(families or [family()], gpus, math.inf, Sweep(slo=slo).slo)


def winner(trials, space):
    return max(trials, key=lambda trial: best_throughput([trial], space.slo)).layout


def best_of_grid(speeds, space):
    found = [0]
    for workers in itertools.product(range(1, 6), repeat=2):
        if sum(workers) <= space.max_gpus:
            layout, streams = Layout(space.shapes[0], workers), 4
            while (load := LoadLevel([simulate(speeds, layout, Slot(streams, 0, 1))])).meets(
                space.slo
            ):
                found.append(load.throughput)
                streams = math.ceil(streams * 1.15)
    return max(found)


@pytest.mark.parametrize(
    ("speeds", "ratio"),
    [
        (Speeds(0.3, 0.01, 0.0002), (5, 1)),
        (Speeds(0.12, 0.01, 0.0002), (2, 1)),
        (Speeds(0.06, 0.01, 0.0002), (1, 1)),
        (Speeds(0.07, 0.01, 0.0002, room=8), (1, 2)),
        (Speeds(0.02, 0.01, 0.0006), (1, 5)),
    ],
)
def test_it_matches_a_grid_from_a_third_of_its_layouts(speeds, ratio):
    trials = tuned(space := space_of(), lambda _: speeds)
    assert best_throughput(trials, space.slo) > 0.95 * best_of_grid(speeds, space)
    assert winner(trials, space).log_ratio == pytest.approx(math.log(ratio[0] / ratio[1]), abs=0.5)
    assert len(trials) <= 5


def test_each_shape_is_measured_once_and_the_best_pair_is_predicted():
    prefills, steps = {"quick": 0.05, "slow": 0.2}, {"lagging": 0.015, "brisk": 0.008}
    pairs = itertools.product(prefills, steps)
    space = space_of(*(family(p, d, prefill=p, decode=d) for p, d in pairs))
    first = [each.layout.name for each in LayoutChooser(space, []).proposals()]
    assert first == ["quick/lagging/1P1D", "slow/brisk/1P1D"]
    trials = tuned(space, lambda x: Speeds(prefills[x.entry[0]], steps[x.entry[1]], 0.0004))
    assert winner(trials, space).shape.entry == ("quick", "brisk")
    assert len(trials) <= 5


def test_flags_are_tried_one_at_a_time_and_then_the_best_together():
    axes = [[f"{name}={value}" for value in range(3)] for name in "abc"]
    families = [family(*entry, decode=entry) for entry in itertools.product(*axes)]
    space = space_of(*families, gpus=2, slo="tpot:20")
    assert len(LayoutChooser(space, []).proposals()) == 7

    def speeds(of):
        good = len({"a=1", "b=2", "c=1"}.intersection(of.entry))
        return Speeds(0.005, 0.01, 0.002 * 0.7**good)

    trials = tuned(space, speeds)
    assert winner(trials, space).shape.entry == ("a=1", "b=2", "c=1")
    assert len(trials) <= 9


def test_an_slo_that_one_stream_misses_ends_the_search_after_one_trial():
    (trial,) = tuned(space_of(slo="tpot:5"), lambda _: Speeds(0.05, 0.01, 0.0002))
    assert [point.max_concurrency for point in trial.points] == [4, 1]


def test_with_no_slo_it_stops_where_the_throughput_is_flat():
    space = space_of(slo=None, gpus=2)
    (trial,) = tuned(space, lambda _: Speeds(0.1, 0.01, 0))
    assert best_throughput([trial], None) == pytest.approx(5000, rel=0.05)
    assert trial.levels[-1].concurrency <= 128


def test_it_says_when_only_the_ceiling_held_the_winner():
    space = space_of(family(ceiling=6))
    trials = tuned(space, lambda _: Speeds(0.01, 0.01, 0))
    assert [load.concurrency for trial in trials for load in trial.levels] == [2, 4, 6]
    assert "was still rising at concurrency 6" in " ".join(account_of(space, trials, {}, ""))


def test_an_invalid_point_is_tried_again_and_then_counts_as_too_high():
    space, crash = space_of(slo=None), Setback(16, "decode-0 died")
    points = [
        point_with(max_concurrency=4, total_token_throughput=400),
        point_with(max_concurrency=16, total_token_throughput=9999, verdict="invalid"),
    ]
    once = LayoutResult(Layout(family(), (1, 1)), points, [crash])
    assert ConcurrencySearch(space, once).next_slot(4, 0) == Slot(16, 0, 1)
    twice = replace(once, setbacks=[crash, crash])
    assert 4 < ConcurrencySearch(space, twice).next_slot(4, 0).concurrency < 16
    assert best_throughput([twice], None) == 400


def test_a_launch_that_fails_twice_gives_up_its_family_alone():
    bad, good = family("bad", decode="bad"), family("good", decode="good")
    failed = LayoutResult(Layout(bad, (1, 1)), [], [Setback(None, "out of memory")] * 2)
    proposals = LayoutChooser(space_of(bad, good), [failed]).proposals()
    assert [each.layout.name for each in proposals] == ["good/1P1D"]


def test_answers_that_take_no_time_do_not_hide_what_prefill_would_gain():
    trials = tuned(space := space_of(slo=None), lambda _: Speeds(0.25, 0.00001, 0))
    assert winner(trials, space).counts == (5, 1)


def test_shapes_that_each_missed_the_slo_with_another_partner_are_tried_together():
    prefills, steps = {"slow": 0.6, "quick": 0.05}, {"lagging": 0.03, "brisk": 0.008}
    pairs = itertools.product(prefills, steps)
    space = space_of(*(family(p, d, prefill=p, decode=d) for p, d in pairs), slo="ttft:500,tpot:17")
    apart = [x for x in space.shapes if x.entry in (("slow", "brisk"), ("quick", "lagging"))]

    def speeds(of):
        return Speeds(prefills[of.entry[0]], steps[of.entry[1]], 0.0002)

    trials = [trial for each in apart for trial in tuned(replace(space, shapes=[each]), speeds)]
    assert [x.layout.name for x in LayoutChooser(space, trials).proposals()] == ["quick/brisk/1P1D"]


def test_a_repeat_that_was_removed_is_measured_again():
    space, only = space_of(slo=None), Layout(family(ceiling=1), (1, 1))
    second = point_with(max_concurrency=1, repeat=2, total_token_throughput=9)
    assert ConcurrencySearch(space, LayoutResult(only, [second])).next_slot(1, 0) == Slot(1, 0, 1)
