import pytest

from orchestrator.spec.schema.values import parse_duration
from tests.support.plans import HEADLINE


def test_it_says_first_what_it_will_try_and_drops_what_cannot_fit(orch):
    shapes = ("--vary", "decode.parallel=TP1,TP8,DEP8", "--vary", "prefill.parallel=TP8,DEP8")
    said = orch("tune", HEADLINE, "--gpus", "32", *shapes, "--slo", "tpot:50", "--dry-run").err
    assert "(in decode.parallel=TP1/prefill.parallel=TP8" in said
    assert "Layouts: 20 on at most 32 GPUs, in 4 combinations" in said
    assert "from 128, up to 512" in said
    assert said.partition("The search measures")[2].count("1P1D") == 2
    assert not (orch.folder / "results").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--gpus", "8"], "needs 16 GPUs, but --gpus allows 8"),
        (["--gpus", "0"], "out of range"),
        (["--budget", "soon"], "is not a time"),
        (["--vary", "decode.mtp"], "has no values"),
        (["--vary", "decode.mpt=0,1"], '"mtp"'),
        (["--vary", "sweep.isl=64,128"], "differ in isl"),
        (["--request-rate", "5"], "chooses the concurrency itself"),
        (["--dataset", "absent.json"], "absent.json"),
    ],
)
def test_a_search_that_cannot_work_is_refused_at_once(orch, options, said):
    assert said in orch("tune", HEADLINE, "--sim", *options, code=2).err


def test_a_job_has_the_nodes_of_the_widest_layout(orch):
    search = ("--gpus", "40", "--slo", "tpot:50", "--vary", "decode.mtp=0,1", "--budget", "2h")
    script = orch("submit", HEADLINE, "--tune", *search, "--print").out
    assert "--nodes=5" in script
    for word in ("orchestrator tune", "--gpus=40", "--vary=decode.mtp=0,1", "--budget=7200s"):
        assert word in script
    assert "Add --tune" in orch("submit", HEADLINE, *search, code=2).err


@pytest.mark.parametrize("text", ["90m", "1.5h", "1h30m", "1 h 30 min", "5400", "5400s", 5400.0])
def test_a_budget_is_read_as_people_write_it(text):
    assert parse_duration(text) == 5400


def test_two_spellings_of_one_value_are_one_layout_shape(orch):
    spellings = """decode.flags.mem-fraction-static='0.8','0.80'"""
    assert "tried only once" in orch("tune", HEADLINE, "--vary", spellings, "--dry-run").err


def test_worker_counts_are_not_an_axis(orch):
    said = orch("tune", HEADLINE, "--vary", "decode.workers=1,2", "--dry-run").err
    assert "tried only once" in said
