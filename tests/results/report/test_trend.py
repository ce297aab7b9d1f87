"""A series of runs of one name says whether it drifted, and marks what happened along the way."""

import random

import pytest

from orchestrator import api
from orchestrator.results.report.answers.trend import trends_in
from orchestrator.results.report.charts import ShownRun
from tests.support.reports import report_opening
from tests.support.runs import CHANGED, write_run

DAY = 24 * 3600


def write_nights(folder, throughputs, changed_from=None):
    """A throughput of None is a night whose only point is invalid."""
    for number, throughput in enumerate(throughputs, 1):
        point = {"benchmark_start_time_unix": 1.7e9 + number * DAY}
        if throughput:
            point["total_token_throughput"] = 16 * throughput
        else:
            point |= {"verdict": "invalid", "reasons": ["decode-0 died"]}
        changes = [CHANGED] if changed_from and number >= changed_from else []
        write_run(folder / f"night-{number}", [point], "sweep.concurrency=32", *changes)
    return folder


def trend_of(runs):
    (trend,) = trends_in([ShownRun(run.name, number, run) for number, run in enumerate(runs)])
    return trend


def test_a_drop_is_named_with_its_night_the_changed_setting_and_the_crashed_night(tmp_path):
    folder = write_nights(tmp_path / "all", [100, 101, None, 100, 88, 87], changed_from=5)
    opening = report_opening(folder)
    for expected in (
        "Throughput fell by 13.0% from the first run to the last, at concurrency 32.",
        "The largest step is -12.0%, from night-4 to night-5",
        "night-5: prefill SOME_SETTING unset -> 1",
        "night-3: decode-0 died",
    ):
        assert expected in opening

    chart = trend_of(api.load_results(folder).runs).charts[0]
    (line,) = chart.series
    assert [mark and mark.y for mark in line.marks] == [100, 101, None, 100, None, 88, 87]
    assert [(band.start, band.end, band.label) for band in chart.bands] == [(1.5, 2.5, "failed")]
    assert [guide.value for guide in chart.guides] == [3.5]
    assert [tick.label for tick in chart.x.ticks] == [f"night-{n}" for n in range(1, 7)]


@pytest.mark.parametrize(
    ("throughputs", "headline"),
    [
        ([100, 102, 99, 101], "Throughput did not drift: it changed by +1.0%"),
        ([100, 98, 96, 94, 92, 90], "Throughput fell by 10.0%"),
        (
            [100, 108, 97, 109, 93],
            "Throughput changed by -7.0%, which may be noise",
        ),
        ([100, 70, 40], "Throughput fell by 60.0%"),
        ([70, 100, 100, 100, 70], "ended near where it began, but jumped by -30.0%"),
        ([100, 100, None], "The latest run failed."),
        ([100, None, None], "No two of these 3 runs measured the same point."),
    ],
)
def test_only_a_change_beyond_the_usual_step_is_called_a_drift(tmp_path, throughputs, headline):
    assert headline in report_opening(write_nights(tmp_path / "all", throughputs))


def test_nights_that_differ_only_by_the_usual_noise_are_seldom_called_a_drift(tmp_path):
    noise, alarms = random.Random(1), 0
    for series in range(20):
        nights = [100 * noise.gauss(1, 0.015) for _ in range(4)]
        runs = api.load_results(write_nights(tmp_path / str(series), nights)).runs
        alarms += trend_of(runs).answer.tone in ("good", "bad")
    assert alarms <= 1


def test_a_change_of_workload_is_never_passed_over_in_silence(tmp_path):
    folder = write_nights(tmp_path / "all", [100, 100])
    later = {"benchmark_start_time_unix": 1.7e9 + 9 * DAY}
    write_run(folder / "fewer", [later], "sweep.concurrency=32", "sweep.num_prompts=40")
    write_run(folder / "shorter", [later], "sweep.concurrency=32", "sweep.isl=512")
    opening = report_opening(folder)
    assert "fewer: sweep num_prompts" in opening
    assert "1 other run of this name measured DeepSeek-R1-0528-MXFP4-v2, 512 in" in opening
