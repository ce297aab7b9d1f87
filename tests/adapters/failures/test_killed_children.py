"""An engine's child that a signal has killed, and the lines that a log really ends with.

The engines' messages are as SGLang 0.5.12 and vLLM 0.32 printed them, or as their source has them.
"""

import pytest

from orchestrator.adapters.failures import read_failure
from orchestrator.deploy.watching.diagnosis import explain_deaths
from orchestrator.deploy.watching.watcher import Observation
from tests.support.plans import plan_of
from tests.support.system import ROOT

RECORDED = ROOT.parent / "shared" / "cases" / "sglang-cpu" / "scheduler-killed" / "server-0.log"
SERVED = 'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK'
SIGQUIT = "[2026-01-01 10:00:09] SIGQUIT received. signum=None, frame=None."
CRASHED = "[2026-01-01 10:00:09] Subprocess scheduler_1 (pid=7) crashed with exit code {code}. "
ENGINE_DEAD = "(APIServer pid=1) EngineDeadError: EngineCore encountered an issue."
WORKER_DIED = "(EngineCore pid=2) Worker proc VllmWorker-0 died unexpectedly (exit code: {code}), "
CORE_EXITED = (
    "(APIServer pid=1) WARNING 01-01 10:00:09 [core_client.py:817] "
    "[shutdown] MPClient: engine core exited unexpectedly; starting cleanup"
)
LOST_PEER = "[2026-01-01 10:00:08 TP0] RuntimeError: Connection closed by peer [10.0.0.3]:4711"

REPORTS = [
    [CRASHED, SIGQUIT],
    [LOST_PEER, CRASHED, SIGQUIT],
    [CRASHED, SIGQUIT, "AttributeError: 'NoneType' object has no attribute 'send'"],
    ["[2026-01-01 10:00:09] Scheduler or DataParallelController 7 terminated with {code}"],
    ["RuntimeError: Rank 0 scheduler died during initialization (exit code: {code})."],
    [WORKER_DIED, "(EngineCore pid=2) RuntimeError: Executor failed.", ENGINE_DEAD],
    ["(APIServer pid=1) RuntimeError: Process ApiServer_0 (PID: 7) died with exit code {code}"],
    [
        "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above. "
        "Failed core proc(s): {{'EngineCore_DP0': {code}}}"
    ],
]


def failure_of(*lines, code=-9):
    return read_failure("\n".join([SERVED, *lines]).format(code=code), has_died=True)


@pytest.mark.parametrize("lines", REPORTS)
@pytest.mark.parametrize(("code", "name"), [(-9, "SIGKILL"), (-11, "SIGSEGV"), (-15, "SIGTERM")])
def test_the_signal_is_named_and_only_sigkill_points_to_host_memory(lines, code, name):
    failure = failure_of(*lines, code=code)
    assert name in failure.cause.text
    assert ("memory" in failure.cause.text + failure.cause.remedy) == (name == "SIGKILL")
    assert not failure.is_casualty


def test_a_signal_that_has_no_name_goes_by_its_number():
    assert "signal 99" in failure_of(CRASHED, code=-99).cause.text


@pytest.mark.parametrize("report", [CORE_EXITED, WORKER_DIED])
def test_where_vllm_does_not_log_the_signal_none_is_named(report):
    cause = failure_of(report, ENGINE_DEAD, code=None).cause
    assert (cause.code, "SIG" in cause.text) == ("child-died", False)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["KeyError: 1", CRASHED, SIGQUIT], None),
        (["(Worker pid=3) KeyError: 1", WORKER_DIED, CORE_EXITED, ENGINE_DEAD], None),
        (["Memory access fault by GPU node-2", CRASHED], "gpu-fault"),
        (["Scheduler watchdog timeout (self.watchdog_timeout=300)", CRASHED], "step-timeout"),
        ([LOST_PEER, "Scheduler or DataParallelController 7 terminated with {code}"], "lost-peer"),
    ],
)
def test_a_child_that_died_of_an_earlier_error_was_not_killed_from_outside(lines, cause):
    failure = failure_of(*lines)
    assert (failure.cause and failure.cause.code) == cause


def test_a_child_that_exits_with_a_status_was_not_killed():
    assert failure_of(CRASHED, SIGQUIT, code=1).cause is None
    assert failure_of(WORKER_DIED, ENGINE_DEAD, code=1).cause is None


@pytest.mark.parametrize(("status", "name"), [(-9, "SIGKILL"), (-11, "SIGSEGV")])
def test_a_process_that_a_signal_kills_without_a_word_is_explained_too(status, name):
    plan = plan_of(topology="dsr1-fp8-h200")
    (error,) = explain_deaths(plan, {"server-0": Observation("exited", 1, status, 60, 99)}, {})
    assert (name in error.remedy, "does not know" in error.remedy) == (True, False)


def test_the_last_lines_are_the_latest_ones():
    start = ["[2026-01-01 10:00:00] Cache flushed successfully!"]
    busy = [f"[2026-01-01 10:00:{n}] Decode batch, #running-req: {n}" for n in range(10, 50)]
    end = ["[2026-01-01 10:00:51] Saving the dump"]
    batch, dump = read_failure("\n".join(start + busy + end), has_died=True).last_lines
    assert (batch.startswith(busy[-1]), dump) == (True, end[0])


def test_a_flood_after_the_last_sign_of_life_does_not_hide_where_it_stopped():
    flood = [f"Still waiting after {n} s" for n in range(500)]
    lines = read_failure("\n".join(["Load weight end.", "Opening the store", *flood])).last_lines
    assert lines[1:] == ["Opening the store", "Still waiting after 499 s  [500 like this]"]


@pytest.mark.skipif(not RECORDED.exists(), reason="needs the shared cases")
def test_the_recording_of_real_sglang(orch):
    said = orch("diagnose", RECORDED).out
    assert ("killed by SIGKILL" in said, "11:03:" in said) == (True, False)
