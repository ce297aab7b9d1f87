"""What a run's folder says was run, and what may be added to it."""

import json
from dataclasses import replace

import pytest

from orchestrator import api
from orchestrator.bench.record import record_run, require_same_sweep
from orchestrator.bench.workloads.replay import ReplayWorkload
from orchestrator.compiler.differences import launch_differences
from orchestrator.results import Accuracy, RunRecord
from orchestrator.results.schema.point import METHOD_VERSION
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.plan.fit import Capacity
from orchestrator.spec.schema.sweep import Sweep
from tests.support.plans import HEADLINE, plan_of
from tests.support.runs import point_with


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def record(fake, folder):
    def record(changes=(), **options):
        with fake.prepared(changes, **options) as live:
            record_run(live, live.plan.sweep, folder)
        folder.write_point(point_with(), {})
        return live.plan

    return record


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"router.flags.policy": "round_robin"}, "--policy random -> round_robin"),
        ({"decode.mtp": 1}, "mtp 0 -> 1"),
        ({"decode.workers": 2}, "workers 1 -> 2"),
        ({"decode.env.A": 1}, "A unset -> 1"),
        ({"image": "other:1"}, "other:1"),
        ({"sweep.seed": 7}, "sweep.seed was 0"),
    ],
)
def test_points_are_never_relabelled(record, folder, change, said):
    record()
    before = folder.read_run()
    with pytest.raises(InputError, match=said):
        record(change)
    assert folder.read_run() == before


def test_points_are_never_added_to_those_whose_tpot_was_timed_otherwise(record, folder):
    record()
    folder.write_point(point_with(repeat=2, held=100, bundled=0), {})
    record()
    folder.write_point(point_with(repeat=3, held=100), {})
    with pytest.raises(InputError, match="held back"):
        record()


@pytest.mark.parametrize("method", [1, METHOD_VERSION + 1])
def test_points_are_never_added_to_those_of_another_method(record, folder, method):
    record()
    folder.write_point(point_with(repeat=2, method=method), {})
    with pytest.raises(
        InputError, match=f"method {method}, and this orch uses method {METHOD_VERSION}"
    ):
        record()


def test_points_are_never_added_to_a_replay_of_other_sessions(folder, tmp_path):
    trace = tmp_path / "sessions.jsonl"
    trace.write_text('{"session_id": "a", "input_length": 9, "output_length": 9}\n')
    sweep = Sweep(trace=str(trace))
    folder.write_run(RunRecord("m", "http://server", "m", False, sweep))
    folder.write_point(ReplayWorkload(sweep).add_fields(point_with()), {})
    require_same_sweep(folder, sweep)
    trace.write_text('{"session_id": "a", "input_length": 9000, "output_length": 9}\n')
    with pytest.raises(InputError, match="had other sessions"):
        require_same_sweep(folder, sweep)


def test_the_launch_that_is_swept_after_an_evaluation_is_the_one_on_record(fake, folder):
    capacities = [Capacity("decode-0", "decode", 8192, 8000)]
    with fake.prepared() as live:
        record_run(live, live.plan.sweep, folder)  # Only the accuracy launch has been up so far.
        folder.write_accuracy(Accuracy("gsm8k", "exact", 1, 0.9, passed=True, concurrency=1))
        live.record = replace(live.record, capacities=capacities)
        record_run(live, live.plan.sweep, folder)
    assert (folder.read_run().capacities, folder.read_accuracy().passed) == (capacities, True)


def test_other_hosts_may_add_points_and_the_first_ones_stay_on_record(fake, record, folder):
    first = record()
    fake.hosts.reverse()
    second = record()
    assert folder.read_run().plan.hosts == first.hosts != second.hosts
    assert folder.read_run().nodes.keys() == {*first.hosts, *second.hosts}


@pytest.mark.parametrize("smaller", [{"concurrency": 8}, {"isl": 16}, {"osl": 4}])
def test_a_smaller_sweep_of_a_run_keeps_its_launch_lines(fake, record, folder, smaller):
    by_lengths = {"decode.limits.context_length": "isl + osl + 256"}
    ran = record({"sweep.concurrency": [8, 640], **by_lengths}, topology=HEADLINE)
    changes = {f"sweep.{key}": value for key, value in smaller.items()}
    again = api.plan(folder.path, set=changes, hosts=fake.hosts, cluster="none")
    for ours, theirs in zip(again.processes, ran.processes, strict=True):
        assert (ours.env, sorted(ours.argv)) == (theirs.env, sorted(theirs.argv))


@pytest.mark.parametrize(
    ("key", "secret"),
    [
        ("flags.api-key", "sglang"),
        ("env.OPENAI_API_KEY", "tokens"),
        ("decode.env.CACHE_KEY", "decode"),
    ],
)
def test_a_secret_that_is_also_a_common_word_is_masked_only_where_it_is_one(
    record, folder, key, secret
):
    record({key: secret})
    plan = folder.read_run().plan
    decode = plan.by_name["decode-0"]
    assert (plan.engine, decode.role, "sglang.launch_server" in decode.argv) == (
        "sglang",
        "decode",
        True,
    )
    assert [*decode.argv, *decode.env.values()].count("<secret>") == 1
    assert "<secret>" not in " ".join(word for word in decode.argv if word != "<secret>")
    assert "total_input_tokens" in json.loads(next(folder.path.glob("points/*")).read_text())


def test_a_failed_evaluation_never_passes_to_another_launch(fake, folder):
    for mtp in (0, 1):
        with fake.prepared({"decode.mtp": mtp}) as live:
            record_run(live, live.plan.sweep, folder)
        assert folder.read_accuracy() is None
        folder.write_accuracy(Accuracy("gsm8k", "exact", 0.1, 0.9, passed=False, concurrency=1))
    assert (folder.path / "eval-failed" / "eval.json").exists()


@pytest.mark.parametrize(
    "key", [{"mounts": ["/patch:/sglang"]}, {"model_dir": "/b"}, {"container_args": ["--cpus=1"]}]
)
def test_what_the_cluster_puts_in_a_container_is_part_of_the_launch(key):
    a, b = plan_of(model_dir="/a"), plan_of(**{"model_dir": "/a"} | key)
    assert [found.name for found in launch_differences(a, b)] == list(key)
    assert launch_differences(replace(a, container_options=None), b) == []
