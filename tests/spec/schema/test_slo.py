import pytest

from orchestrator.results.load_level import LoadLevel
from orchestrator.spec.schema.sweep import Sweep
from tests.support.plans import errors_of, plan_of
from tests.support.runs import point_with


@pytest.mark.parametrize(
    "written",
    [
        "p99_ttft:2000,median_interactivity:30",
        "P99_TTFT = 2000  median_interactivity:30",
        "{p99_ttft: 2000, median_interactivity: 30}",
        "{ttft: 2000, at: p99, median_interactivity: 30}",
    ],
)
def test_each_limit_has_its_own_statistic(written):
    slo = plan_of(f"sweep.slo={written}").sweep.slo
    assert str(slo) == "p99 TTFT within 2000 ms and median tokens/s per user of at least 30"
    assert Sweep.model_validate(Sweep(slo=slo).model_dump(mode="json")).slo == slo


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("p99_tft:2000", "p99_ttft"),
        ("at:p99", "sets no limit"),
        ("ttft:1,ttft:2", "twice"),
        ("ttft:2s", "number of ms"),
        ("p95_ttft:2000", "p90, p99"),
    ],
)
def test_a_limit_that_cannot_be_read_is_refused(written, said):
    assert said in str(errors_of(f"sweep.slo={written}")[0])


def test_interactivity_is_a_limit_on_tpot():
    load = LoadLevel([point_with(median_tpot_ms=25, p90_tpot_ms=50)])
    assert load.meets(Sweep(slo="median_interactivity:40").slo)
    assert not load.meets(Sweep(slo="interactivity:21").slo)
    assert Sweep(slo="interactivity:20,ttft:9").slo.for_each_request.tpot == 50


def test_the_wait_for_a_stream_counts_against_a_limit():
    load = LoadLevel([point_with(p90_ttft_ms=50, p90_tpot_ms=10, p90_wait_ms=400)])
    assert load.meets(Sweep(slo="tpot:10,ttft:450").slo)
    assert not load.meets(Sweep(slo="ttft:300").slo)
