import itertools
import json
import random

import pytest

from orchestrator.campaign.suite.load_order import best_order
from tests.support.plans import plan_of, schedule_of
from tests.support.system import ROOT

SUITE = "dsr1-fp4-suite"
RECORDED = ROOT.parent / "shared" / "data" / "dsr1-fp4-launches.jsonl"


def starts(order):
    return sum(len(new - old) for old, new in itertools.pairwise([frozenset(), *order]))


def test_the_order_is_close_to_the_best_that_there_is():
    chance, excess = random.Random(0), []
    for _ in range(40):
        needs = [frozenset((host, chance.randrange(3)) for host in range(3)) for _ in range(6)]
        order = best_order(needs)
        assert sorted(order) == list(range(6))
        best = min(map(starts, itertools.permutations(needs)))
        excess.append(starts(needs[index] for index in order) - best)
    assert sum(excess) <= 1


def test_each_entry_is_launched_exactly_as_it_would_be_alone():
    planned = schedule_of(SUITE, hosts="a,b,c")
    assert (len(planned.steps), planned.loads) == (22, 21)
    for plan in (step.plan for step in planned.steps):
        sets = [
            f"{g.role}={{workers: {g.workers}, parallel: {g.parallel}, mtp: {g.mtp}}}"
            for g in plan.groups
        ]
        alone = plan_of(*sets, f"sweep.concurrency={plan.sweep.concurrency}", hosts="a,b,c")
        assert alone.processes == plan.processes


@pytest.mark.skipif(
    not RECORDED.exists(), reason="the recorded launches are not beside the checkout"
)
def test_the_shipped_suite_has_the_recorded_layouts():
    def layout(isl, osl, concurrency, prefill, decode, **_):
        return str(
            [isl, osl, concurrency, sorted(({"mtp": 0} | prefill).items()), sorted(decode.items())]
        )

    rows = map(json.loads, RECORDED.read_text().splitlines())
    plans = [step.plan for step in schedule_of(SUITE).steps]
    groups = [
        {g.role: {k: getattr(g, k) for k in ("workers", "parallel", "mtp")} for g in p.groups}
        for p in plans
    ]
    assert sorted(
        layout(**dict(p.sweep), **g) for p, g in zip(plans, groups, strict=True)
    ) == sorted(layout(**row) for row in rows if row["mode"] == "throughput")


@pytest.mark.parametrize("count", [4, 5, 6, 7, 12, 64])
def test_spare_hosts_become_lanes_that_never_share_one(count):
    planned = schedule_of(SUITE, hosts=f"n[1-{count}]")
    assert len({step.entry.name for step in planned.steps}) == len(planned.steps) == 22
    assert max(map(len, planned.stages)) > 1
    for stage in planned.stages:
        used = [{host for step in lane.steps for host in step.plan.hosts} for lane in stage]
        assert sum(map(len, used)) == len(set().union(*used)) <= count


def test_interleaved_variants_alternate_on_the_same_hosts():
    sets = ("matrix={decode.mtp: [0, 1]}", "interleave=true", "sweep.repeat=3")
    planned = schedule_of("dsr1-fp4-disagg", *sets, hosts="a,b,c,d")
    order = [(step.plan.groups[1].mtp, step.passes) for step in planned.steps]
    assert order == [(0, 1), (1, 1), (1, 2), (0, 2), (0, 3), (1, 3)]
    assert (planned.hosts, planned.loads) == (["a", "b"], 5)
