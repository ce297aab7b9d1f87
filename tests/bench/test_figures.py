import json
from array import array

import numpy as np
import pytest

from orchestrator.bench.figures import compute_figures
from orchestrator.bench.load.gaps import GapHistogram
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.load.messages import Batch, Outcome, Report, Request
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target
from tests.bench.traffic.test_random_prompts import RECORDED


@pytest.fixture
def figures():
    requests = [Request(0, 0, 100, 11), Request(0, 0, 200, 21), Request(0, 0, 400, 5)]
    outcomes = [
        Outcome(sent=10, first=10.1, last=10.6, ended=10.6, output_tokens=11),
        Outcome(sent=10, first=10.3, last=12.3, ended=12.3, output_tokens=21),
        Outcome(sent=11, first=13, last=14, ended=14, output_tokens=2, failure="cut stream"),
    ]
    batch = Batch(Target("http://localhost", "model"), b"", "", "", requests, 2)
    report = Report(outcomes, {}, False, 0, cpu_seconds=1, seconds=4, mean_lag=0, max_lag=0)
    measurement = Measurement(batch, outcomes, reports=[report])
    measurement.gaps.add(array("f", [0.5, 1, 1]).tobytes())
    return compute_figures(measurement, Sweep(goodput="ttft:400 tpot:60"), "tokenizer").as_json()


def test_figures_follow_their_definitions_and_leave_failures_out(figures):
    expected = {
        "duration": 4,
        "completed": 2,
        "failed": 1,
        "peak_concurrency": 2,
        "output_throughput": 32 / 4,
        "total_token_throughput": 332 / 4,
        "request_goodput:": 1 / 4,
        "mean_ttft_ms": 200,
        "std_ttft_ms": 100,
        "p90_ttft_ms": 280,
        "mean_tpot_ms": 75,
        "median_itl_ms": 1000,
        "mean_e2el_ms": 1450,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert (figures["output_lens"], figures["failures"]) == ([11, 21, 0], {"cut stream": 1})


@pytest.mark.skipif(not RECORDED.exists(), reason="the recorded result is not beside the checkout")
def test_every_raw_key_of_inferencex_is_there(figures):
    assert json.loads(RECORDED.read_text()).keys() <= figures.keys()


def test_gaps_agree_with_numpy():
    seconds = np.random.default_rng(0).lognormal(-4, 1.5, 30_001).astype(np.float32)
    gaps, percents = GapHistogram(), [0, 50, 90, 99.9, 100]
    for part in np.array_split(seconds, 7):
        gaps.add(part.tobytes())
    assert (gaps.mean, gaps.std) == pytest.approx((seconds.mean(), seconds.std()))
    assert gaps.percentiles(percents) == pytest.approx(np.percentile(seconds, percents), rel=1e-4)
