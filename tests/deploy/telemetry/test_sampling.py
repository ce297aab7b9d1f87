import threading
from dataclasses import replace

import pytest

from orchestrator.compiler.differences import launch_differences
from orchestrator.deploy.telemetry.sampler import Sampler
from orchestrator.deploy.telemetry.sources import READER, Source, foreign_sources
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results.store.series import FIGURES
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.plan.settings import OBSERVE
from tests.support.plans import DYNAMO, TRTLLM, flags, plan_of
from tests.support.system import eventually

STAGE = "sglang:per_stage_req_latency_seconds"


def test_what_each_tp_rank_repeats_counts_once_and_other_labels_add_up():
    page = "".join(
        f'{STAGE}_count{{dp_rank="{dp}",stage="prefill_forward",tp_rank="{tp}"}} {10 + dp}.0\n'
        f'{STAGE}_bucket{{dp_rank="{dp}",le="1",stage="prefill_forward",tp_rank="{tp}"}} 99.0\n'
        for dp in (0, 1)
        for tp in (0, 1)
    )
    page += 'sglang:e2e_request_latency_seconds_sum{is_streaming="true"} 2.5\n'
    page += 'sglang:e2e_request_latency_seconds_sum{is_streaming="false"} 1e0\n'
    page += "sglang:token_usage NaN\nsglang:num_running_reqs -5\n# HELP sglang:num_queue_reqs 7\n"
    assert READER.read(page) == {
        "0": {"forward_count": 10},
        "1": {"forward_count": 11},
        "": {"request_seconds": 3.5},
    }


def test_of_two_metrics_for_one_figure_the_better_is_used():
    page = 'vllm:num_requests_waiting{engine="0"} 9\n'
    assert READER.read(page) == {"0": {"waiting": 9}}
    for reason, count in (("capacity", 2), ("deferred", 7)):
        page += f'vllm:num_requests_waiting_by_reason{{engine="0",reason="{reason}"}} {count}\n'
    assert READER.read(page) == {"0": {"waiting": 2, "awaiting_kv": 7}}


def test_sglangs_priorities_are_not_added_to_their_total_and_its_handshake_is_no_admission():
    page = "".join(f'sglang:num_running_reqs{{priority="{p}"}} {n}\n' for p, n in (("", 9), (1, 9)))
    page += f'{STAGE}_sum{{stage="decode_bootstrap"}} 8\nsglang:kv_transfer_alloc_ms_sum 500\n'
    assert READER.read(page) == {"": {"running": 9, "admission_seconds": 0.5}}


def test_every_signal_has_a_column():
    assert {signal.column for signal in READER.signals} == set(FIGURES["servers"])


def test_a_source_that_hangs_or_fails_holds_up_no_other():
    released, rows = threading.Event(), []
    sources = [
        Source("hung", lambda: released.wait() and {"servers": [{"late": 1}]}),
        Source("broken", lambda: 1 / 0),
        Source("sound", lambda: {"servers": [{"running": 1}]}),
    ]
    sampler = Sampler(sources, lambda _, more: rows.extend(more))
    with TaskGroup() as tasks:
        sampler.start(tasks)
        eventually(lambda: rows[1:] and "division" in sampler.silent[sources[1]])
        sampler.catch_up()
        sampler.stop()
        released.set()
    assert [source.name for source in sampler.silent] == ["hung", "broken"]
    assert all(row.keys() == {"time", "running"} for row in rows)


@pytest.mark.parametrize(
    "given", [["http://a:1/metrics"], ["encode=a:1"], ["decode="], ["server=a:1", "decode=a:2"]]
)
def test_metrics_need_a_role_and_a_url(given):
    with pytest.raises(InputError, match="--metrics"):
        foreign_sources(given)


def test_observing_turns_the_engines_metrics_on_and_is_one_setting():
    on, off = plan_of(), plan_of("observe=false")
    assert ["enable-metrics" in flags(plan.ranks[0]) for plan in (on, off)] == [True, False]
    assert [str(found) for found in launch_differences(on, off)] == ["observe true -> false"]
    assert launch_differences(on, plan_of("flags.enable-metrics=true")) == []
    assert len(launch_differences(on, plan_of("flags.enable-metrics=false"))) == 2


@pytest.mark.parametrize(("topology", "change"), [(TRTLLM, "name=a"), (DYNAMO, "engine=trtllm")])
def test_trtllms_metrics_slow_its_steps_so_only_the_user_turns_them_on(topology, change):
    default = plan_of(change, topology=topology)
    assert "return_perf_metrics" not in default.groups[0].config
    asked = plan_of(change, "config.return_perf_metrics=true", topology=topology)
    assert asked.groups[0].config["return_perf_metrics"] is True


def test_a_setting_that_an_earlier_release_added_for_observing_shows_as_a_difference():
    asked = plan_of("config.return_perf_metrics=true", topology=TRTLLM)
    groups = []
    for group in asked.groups:
        settings = [
            replace(s, origin=OBSERVE) if s.key.name == "return_perf_metrics" else s
            for s in group.settings
        ]
        groups.append(replace(group, settings=tuple(settings)))
    earlier = replace(asked, groups=tuple(groups))
    differences = launch_differences(earlier, plan_of(topology=TRTLLM))
    assert ["return_perf_metrics" in found.name for found in differences] == [True, True]
