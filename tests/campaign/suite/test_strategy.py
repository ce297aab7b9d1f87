from orchestrator.campaign.strategy import Failure, Outcome
from orchestrator.campaign.suite.strategy import SuiteStrategy, trials_of
from tests.support.plans import HEADLINE, schedule_of

TWO_ENTRIES = "matrix={decode.mtp: [0, 1]}"


def announced(schedule, failing=()):
    """Run the strategy to its end, and return it with what it announced in each round."""
    strategy = SuiteStrategy(trials_of(schedule, with_eval=False))
    rounds = []
    while trials := strategy.next_round():
        rounds.append([strategy.begin(trial) for trial in trials])
        for trial in trials:
            failure = Failure("it crashed") if trial.name in failing else None
            strategy.record_outcome(trial, Outcome(failure=failure))
    return strategy, rounds


def test_a_stage_is_one_round_and_each_lane_counts_its_own_entries():
    _, rounds = announced(schedule_of(HEADLINE, TWO_ENTRIES, hosts="a,b,c,d"))
    assert rounds == [["Entry 1 of 1: decode.mtp=0", "Entry 1 of 1: decode.mtp=1"]]


def test_only_the_first_lane_keeps_its_workers_for_the_next_stage():
    (stage,) = trials_of(schedule_of(HEADLINE, TWO_ENTRIES, hosts="a,b,c,d"), with_eval=False)
    places = [(trial.placement.used_hosts, trial.frees_hosts) for trial in stage]
    assert places == [(["a", "b"], False), (["c", "d"], True)]


def test_an_interleaved_entry_that_has_failed_gets_no_more_turns():
    schedule = schedule_of(HEADLINE, TWO_ENTRIES, "interleave=true", "sweep.repeat=2", hosts="a,b")
    strategy, rounds = announced(schedule, failing=["decode.mtp=1"])
    assert rounds == [
        ["Entry 1 of 4: decode.mtp=0, repeat 1"],
        ["Entry 2 of 4: decode.mtp=1, repeat 1"],
        ["Entry 4 of 4: decode.mtp=0, repeat 2"],
    ]
    assert strategy.failures == {"decode.mtp=1": "it crashed"}
