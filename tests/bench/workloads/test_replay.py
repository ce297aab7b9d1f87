import json
import sys

import msgspec
import pytest

from orchestrator.adapters.frontends import frontend_of
from orchestrator.bench.figures import compute_figures
from orchestrator.bench.server import foreign_server
from orchestrator.bench.sweep import run_sweep
from orchestrator.bench.tokenization.vocabulary import simulated_vocabulary
from orchestrator.bench.traffic.random_prompts import probe_batch
from orchestrator.bench.workloads import replay
from orchestrator.bench.workloads.aiperf import (
    aiperf_arguments,
    copy_as_utf8,
    read_records,
    trace_files,
)
from orchestrator.bench.workloads.replay import ReplayWorkload
from orchestrator.progress.reporter import Reporter
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError, RunError
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target
from tests.support.odd_servers import Sound, serving
from tests.support.plans import plan_of
from tests.support.requests import bodies

TARGET = Target("http://router", "m")


def as_replayed(point, sweep):
    return ReplayWorkload(sweep).add_fields(point)


def record(start, tpot_ms, error=None, **metadata):
    """Of a request with 90 tokens in, 10 out, and its first after 100 ms."""
    latency = 100 + 9 * tpot_ms
    values = {"input_sequence_length": 90, "output_sequence_length": 10}
    values |= {"time_to_first_token": 100, "request_latency": latency}
    values["inter_chunk_latency"] = [tpot_ms] * 9
    times = {"request_start_ns": start * 10**9, "request_end_ns": start * 10**9 + latency * 10**6}
    metrics = {} if error else {name: {"value": value} for name, value in values.items()}
    return (
        json.dumps({"metadata": times | metadata, "metrics": metrics, "error": error}).encode()
        + b"\n"
    )


def test_figures_follow_their_definitions():
    lines = [record(1, 10), record(2, 100), record(2, 0, error={"message": "overloaded"})]
    lines += [record(0, 5, benchmark_phase="warmup"), record(9, 5, was_cancelled=True), b'{"cut']
    measurement, sweep = read_records(lines, TARGET, 2), Sweep(trace="agentx", duration=600)
    point = msgspec.structs.replace(compute_figures(measurement, sweep, "t"), gpus={"server": 4})
    assert (point.completed, measurement.examples) == (2, {"error": "overloaded"})
    replayed = as_replayed(point, sweep)
    assert replayed.tput_per_gpu == pytest.approx(200 / 2 / 4)
    assert replayed.p90_interactivity == pytest.approx(1000 / 91)
    assert not replayed.canonical
    assert not as_replayed(point, Sweep(trace="agentx", duration=900)).canonical
    as_the_fork = ["--warmup-requests-per-lane=10", "--trace-idle-gap-cap-seconds", "300"]
    assert as_replayed(
        point, Sweep(trace="agentx", duration=900, aiperf_args=as_the_fork)
    ).canonical


@pytest.mark.parametrize(
    ("written", "asked", "failure"),
    [(10, 10, ""), (12, 10, ""), (10, 30, "too few tokens"), (8192, 30, "too many tokens")],
)
def test_an_answer_of_another_length_than_was_asked_for_fails(written, asked, failure):
    line = json.loads(record(1, 10))
    line["metrics"]["output_sequence_length"]["value"] = written
    line["metrics"]["osl_mismatch_diff_pct"] = {"value": (written - asked) / asked * 100}
    measurement = read_records([json.dumps(line).encode() + b"\n"], TARGET, 1)
    point = compute_figures(measurement, Sweep(trace="agentx"), "t")
    assert (measurement.outcomes[0].failure, point.requested.mean_output) == (failure, asked)


@pytest.mark.parametrize(
    ("changes", "needs_both_keys"),
    [([], True), (["engine_version=0.1.6", "image=rocm/atom-dev:nightly_202608201403"], False)],
)
def test_an_atom_build_that_knows_only_max_tokens_gets_it_through_atomesh(
    tmp_path, changes, needs_both_keys
):
    """atomesh renames max_tokens to max_completion_tokens, unless the request has that too."""
    plan = plan_of(*changes, topology="dsv4-pro-atom-disagg")
    fields = frontend_of(plan).engine.chat_fields(plan.workers[-1].leader)
    target = Target("http://router", "m", is_chat=True, chat_fields=fields)
    words = aiperf_arguments(Sweep(trace="agentx"), 1, target, "t", None, tmp_path)
    assert "--use-legacy-max-tokens" in words
    assert ("--extra-inputs=max_completion_tokens:" in " ".join(words)) == needs_both_keys
    (body,) = bodies(probe_batch(Sweep(), simulated_vocabulary(), target, words=4, osl=7))
    assert (body["max_tokens"], "max_completion_tokens" in body) == (7, needs_both_keys)


def test_only_a_short_scenario_overrides_aiperfs_guard(tmp_path):
    def words(**keys):
        return " ".join(aiperf_arguments(Sweep(**keys), 32, TARGET, "t", None, tmp_path))

    assert "--scenario=inferencex-agentx-mvp" in words(trace="agentx")
    assert "--unsafe-override" not in words(trace="agentx")
    assert "--unsafe-override" in words(trace="agentx", duration=600)
    assert "--cache-bust=first" in words(trace="own.jsonl")
    assert "--cache-bust=first" not in words(trace="own.jsonl", aiperf_args=["--cache-bust=none"])
    assert "--connection-reuse-strategy=never" in words(trace="agentx")
    assert "--scenario" not in words(trace="own.jsonl", duration=600)


def test_a_trace_that_is_not_there_is_refused(tmp_path):
    (tmp_path / "prose.jsonl").write_text("hello")
    for path in (tmp_path, tmp_path / "absent.jsonl", tmp_path / "prose.jsonl"):
        with pytest.raises(InputError, match="holds no trace"):
            trace_files(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_aiperf_gets_plain_text_however_the_trace_was_saved(tmp_path, encoding):
    (saved := tmp_path / "t.jsonl").write_bytes('{"text": "é"}\r\n'.encode(encoding))
    (folder := tmp_path / "copy").mkdir()
    with open(copy_as_utf8(str(saved), folder), "rb") as copy:
        assert copy.read() == '{"text": "é"}\n'.encode()


# It takes the file of records to export, and then aiperf's own arguments.
FAKE_AIPERF = """
import shutil, sys
out = next(word for word in sys.argv if word.startswith("--artifact-dir=")).partition("=")[2]
print("Phase (profiling) started")
shutil.copy(sys.argv[1], f"{out}/profile_export.jsonl")
"""


@pytest.fixture
def replayed(tmp_path, monkeypatch):
    def run(records):
        exported, trace = tmp_path / "records", tmp_path / "sessions.jsonl"
        exported.write_bytes(b"".join(records))
        trace.write_text('{"session_id": "a", "input_length": 90, "output_length": 10}\n')
        command = [sys.executable, "-c", FAKE_AIPERF, str(exported)]
        monkeypatch.setattr(replay, "_aiperf_command", lambda: command)
        sweep = Sweep(
            trace=str(trace), concurrency=1, tokenizer="simulated", canary={"enabled": False}
        )
        folder = RunFolder(tmp_path / "run")
        with serving(Sound) as backend:
            run_sweep(foreign_server(backend.url, "m", None, Cluster()), sweep, folder, Reporter())
        return folder

    return run


def test_a_replay_is_stored_as_a_point_beside_aiperfs_own_files(replayed):
    folder = replayed([record(1, 10), record(2, 10)])
    (point,) = folder.read_points()
    assert (point.trace, point.completed, point.canonical) == ("sessions.jsonl", 2, False)
    assert "started" in (folder.path / "aiperf-conc1" / "console.log").read_text()


def test_a_replay_that_measured_nothing_is_an_error(replayed):
    with pytest.raises(RunError, match="aiperf did not complete the replay"):
        replayed([])
