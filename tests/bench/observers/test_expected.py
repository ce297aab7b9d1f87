from orchestrator.bench.observers.expected import Expectation
from orchestrator.spec.schema.sweep import Sweep
from tests.support.runs import point_with


def test_the_published_shortfall_of_an_atom_server_shows_within_a_minute():
    """github.com/ROCm/ATOM/issues/1302 took 22 minutes to learn this."""
    published = {"concurrency": 4, "isl": 8192, "osl": 1024, "total_token_throughput": 1868.5}
    sweep = Sweep(isl=8192, osl=1024, expected=[published | {"median_tpot_ms": 15.68}])
    expectation = Expectation.of(sweep, 4)
    assert expectation.shortfall_in_idle_tpot(0.232).startswith("the server is 14.8 times too slow")
    assert expectation.shortfall_in_progress(finished=0, seconds=40).startswith(
        "the server is at least 2.3 times"
    )
    assert "13.5 times" in expectation.shortfall_in_figures(
        point_with(total_token_throughput=138, output_throughput=1)
    )

    assert expectation.shortfall_in_idle_tpot(0.02) == ""
    assert not any(
        expectation.shortfall_in_progress(4 * (second // 30), second) for second in range(600)
    )
    assert (
        Expectation.of(sweep, 8) is Expectation.of(sweep.model_copy(update={"isl": 64}), 4) is None
    )
