"""A point's life, with a load that is only written down."""

import json
import time

import pytest

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.load.messages import Outcome, Report
from orchestrator.bench.observers.prompt_tokens import CacheHitCheck
from orchestrator.bench.server import Server
from orchestrator.bench.sweep import measure_point
from orchestrator.bench.tokenization.vocabulary import simulated_vocabulary
from orchestrator.deploy.fleet.http import Reply
from orchestrator.deploy.telemetry import sampler
from orchestrator.deploy.telemetry.sources import Source
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results import Reason
from orchestrator.results.export import aggregated_result
from orchestrator.results.schema.point import Slot
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.sweep import Sweep, Tag
from tests.support.plans import plan_of
from tests.support.system import PATIENCE_SECONDS, eventually

CANARY = {"questions": [{"ask": "Where?", "answer": "Paris"}]}


class FakeServer(Server):
    def __init__(self):
        super().__init__("http://server", "m", None, Cluster())
        self.answer, self.lost, self.history = "Paris", [], []
        self.http = self._reply

    def losses(self):
        return self.lost

    def _reply(self, url, *_):
        self.history.append("flush" if url.endswith("flush_cache") else "canary")
        return Reply(200, f'{{"choices": [{{"text": "{self.answer}", "finish_reason": "stop"}}]}}')


class FakeLoad:
    """Each wave of requests takes a second, and its first tokens come after 100 ms."""

    cores = 2

    def __init__(self, server):
        self.server, self.failure, self.meanwhile = server, "", lambda: None

    def run(self, batch, processes, carry_on):
        self.processes = processes
        self.server.history.append(f"{len(batch.requests)} requests")
        self.meanwhile()
        carry_on(0, 0)
        outcomes = [
            Outcome(t, t + 0.1, t + 0.99, t + 0.99, r.input_tokens, r.output_tokens, self.failure)
            for index, r in enumerate(batch.requests)
            for t in [1 + index // batch.concurrency]
        ]
        return Measurement(batch, outcomes, reports=[Report(outcomes, {}, False, 0, 0.1, 9, 0, 0)])


@pytest.fixture
def attempt(tmp_path):
    sweep, server = Sweep(isl=32, osl=8, canary=CANARY), FakeServer()
    load, folder = FakeLoad(server), RunFolder(tmp_path)
    return Attempt(
        server, sweep, simulated_vocabulary(), folder, Slot(4, 0, 1), True, load, TaskGroup(), id
    )


def test_it_is_checked_flushed_and_warmed_before_it_is_measured(attempt):
    point = measure_point(attempt)
    assert attempt.server.history == ["canary", "flush", "8 requests", "canary", "40 requests"]
    assert (point.verdict, point.completed, point.caches_flushed) == ("valid", 40, True)
    assert point.median_ttft_ms == pytest.approx(100)
    assert attempt.folder.read_points() == [point]
    requests = attempt.folder.path / "requests" / f"{point.name}.json"
    assert len(json.loads(requests.read_text())["requests"]) == 40


def test_a_server_that_talks_nonsense_gets_no_load(attempt):
    attempt.server.answer = "Lyon"
    point = measure_point(attempt)
    assert (point.verdict, point.reason_codes) == ("invalid", ["canary-failed"])
    assert not any("requests" in line for line in attempt.server.history)
    assert point.median_ttft_ms is None


def test_a_death_is_the_only_reason_given_for_the_failures_that_it_caused(attempt):
    attempt.generator.failure = "cut"
    attempt.generator.meanwhile = lambda: attempt.server.lost.append(Reason("invalid", "died", "x"))
    point = measure_point(attempt)
    assert (point.reasons, point.reason_codes) == (["x"], ["died"])
    assert attempt.reasons_to_stop


def test_an_observer_that_fails_is_not_lost(attempt):
    attempt.server.flush_caches = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        measure_point(attempt)


def test_a_point_outlives_its_explanation(attempt):
    attempt.server.sources = [
        Source("odd", lambda: {"servers": [{"role": "odd", "running": 1}]}, "decode")
    ]
    attempt.probe = lambda *_: 1 / 0
    attempt.folder.path.joinpath("series").write_text("in the way")
    point = measure_point(attempt)
    assert (point.verdict, point.bottleneck.stage) == ("valid", "unknown")


def test_a_bug_in_the_explanation_keeps_the_verdict_and_leaves_its_traceback(attempt):
    row = {"process": "decode-0", "role": "decode", "rank": "", "running": 1}
    attempt.server.sources = [Source("decode-0", lambda: {"servers": [row]}, "decode")]
    attempt.generator.meanwhile = lambda: eventually(
        lambda: any(attempt.folder.path.rglob("*.csv"))
    )
    attempt.probe = lambda *_: 1 / 0
    point = measure_point(attempt)
    (traceback,) = (attempt.folder.path / "bugs").iterdir()
    assert (point.verdict, point.bottleneck) == ("valid", None)
    assert str(traceback) in point.notes[0]
    assert "ZeroDivisionError" in traceback.read_text()


def test_a_bug_in_a_check_keeps_the_figures_and_never_lets_them_pass(attempt, monkeypatch):
    def fail(*_):
        raise KeyError(attempt.server.secrets[0])

    attempt.server.secrets = ["sk-0123456789abcdef"]
    monkeypatch.setattr(CacheHitCheck, "finish", fail)
    measure_point(attempt)
    (point,) = attempt.folder.read_points()
    (traceback,) = (attempt.folder.path / "bugs").iterdir()
    assert (point.verdict, point.reason_codes, point.completed) == ("unverified", ["orch-bug"], 40)
    assert "KeyError" in traceback.read_text()
    assert "sk-0123" not in traceback.read_text()


def test_counters_are_read_between_the_warm_up_and_the_measured_load(attempt, monkeypatch):
    """Otherwise a cache hit at the end of the warm-up would be counted for the point."""
    monkeypatch.setattr(sampler, "CATCH_UP_SECONDS", PATIENCE_SECONDS)
    counters, sampled, sampled_before_a_stage = {"cache_hits": 0}, [], []

    def read_slowly():
        row = {"process": "prefill-0", "role": "prefill", "rank": ""} | counters
        time.sleep(0.05)
        sampled.append(row["cache_hits"])
        return {"servers": [row]}

    def serve_a_stage():
        sampled_before_a_stage.append(sampled[-1:])
        eventually(lambda: len(sampled) > 1)
        counters["cache_hits"] += 256

    attempt.server.sources = [Source("prefill-0", read_slowly, "prefill")]
    attempt.generator.meanwhile = serve_a_stage
    measure_point(attempt)
    assert sampled_before_a_stage[1] == [256]


@pytest.mark.parametrize(("cores", "processes"), [(1, 1), (64, 3)])
def test_the_load_is_spread_by_the_cores_of_the_machine_that_makes_it(attempt, cores, processes):
    attempt.generator.cores, attempt.slot = cores, Slot(5000, 0, 1)
    attempt.sweep = Sweep(isl=4, osl=2, num_prompts=5000, warmups=0, canary=CANARY)
    measure_point(attempt)
    assert attempt.generator.processes == processes


def test_every_key_of_a_sweep_says_what_it_does():
    uses = Tag.WORKLOAD | Tag.METHOD | Tag.CLIENT | Tag.JUDGING | Tag.EXTENT
    tagged = Sweep().values_tagged(uses) | Sweep(trace="agentx").values_tagged(uses)
    tagged |= Sweep(dataset="chats.jsonl").values_tagged(uses)
    assert tagged.keys() == Sweep.model_fields.keys()


@pytest.mark.parametrize(("waived", "verdict"), [("[]", "unverified"), ("layout-changed", "valid")])
def test_a_worker_is_labelled_with_the_layout_that_it_runs(attempt, waived, verdict):
    flags = "decode.flags={enable-dp-attention: true, dp-size: 8}"
    attempt.server.plan = plan = plan_of(flags, f"waive={waived}", topology="dsr1-fp4-disagg-tp8")
    point = measure_point(attempt)
    assert (point.verdict, plan.groups[1].label) == (verdict, "TP8 run as DP8 EP1")
    assert aggregated_result(point, plan)["decode_dp_attention"] == "true"


def test_a_trace_with_no_timestamps_says_that_it_went_in_a_closed_loop(attempt, tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text('{"input_length": 9, "output_length": 2, "arrival": 5}\n' * 4)
    attempt.sweep = Sweep(dataset=str(trace), canary=CANARY)
    assert "sent at a fixed concurrency" in measure_point(attempt).notes[0]
