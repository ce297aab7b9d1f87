import pytest

from orchestrator.deploy.watching.diagnosis import explain_deaths
from orchestrator.deploy.watching.watcher import Observation
from orchestrator.spec.diagnostics import RunError
from tests.support.plans import TRTLLM, plan_of

PLAN = plan_of("decode.parallel=DEP16", "decode.combine_dtype=bf16", hosts="a,b,c")
EXCEPTION = "[TP3] Scheduler hit an exception: Traceback (most recent call last):"
SIGQUIT = "Received sigquit from a child process. It usually means the child failed."
PEER = [EXCEPTION, "RuntimeError: Connection closed by peer [10.0.0.3]:4711", SIGQUIT]
OOM = [EXCEPTION, "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2 GiB", SIGQUIT]


def explained(**logs):
    """Each value is when it died, or None, and its log."""
    logs = {name.replace("_", "-", 1).replace("_", "."): found for name, found in logs.items()}
    seen = {process.name: Observation("running") for process in PLAN.processes}
    for name, (ended_at, lines) in logs.items():
        if ended_at:
            seen[name] = Observation("exited", 1, -9, 60, ended_at, tail="\n".join(lines))
    texts = {name: "\n".join(lines) for name, (_, lines) in logs.items()}
    return list(map(str, explain_deaths(PLAN, seen, texts)))


def test_the_first_to_die_is_blamed_and_the_others_follow_in_order():
    transfer = ["transport retry counter exceeded"]
    first, *rest = explained(prefill_0=(3, transfer), decode_0=(2, PEER), decode_0_1=(1, []))
    assert first.startswith("decode-0.1 on c was killed")
    assert "the first to fail" in first
    assert "dmesg" in first
    assert [note.split()[1] for note in rest] == ["decode-0", "prefill-0"]


@pytest.mark.parametrize("ended_at", [2, None])
def test_a_casualty_is_not_blamed_for_dying_faster_than_the_culprit(ended_at):
    first, casualty = explained(decode_0=(1, PEER), decode_0_1=(ended_at, OOM))
    assert first.startswith("decode-0.1 on c")
    assert "HIP out of memory" in first
    assert casualty.startswith("then decode-0 on b")


def test_an_unknown_failure_shows_its_exception_and_guesses_nothing():
    (said,) = explained(decode_0=(1, [EXCEPTION, "KeyError: 'q_proj'", *[SIGQUIT] * 40]))
    assert "| KeyError: 'q_proj'" in said
    assert "Likely cause" not in said


def test_a_failed_transfer_long_ago_does_not_explain_a_death():
    (said,) = explained(decode_0=(1, ["transport retry counter exceeded", *["Decode batch"] * 200]))
    assert "RDMA" not in said


def test_a_hang_with_a_known_cause_is_not_given_more_time(fake):
    log = b"[aiter] waiting for baton release at /tmp/a.lock\n" + b"still here, at 1\n" * 30
    fake.habits["prefill-0"] = {"is_healthy": False, "log": log}
    with pytest.raises(
        RunError, match=r"(?s)hung.*\[30 like this\].*AITER's lock /tmp/a.lock"
    ) as e:
        fake.up({"hang_timeout": 1})
    assert "raise hang_timeout" not in str(e.value)


def test_a_warning_at_the_start_of_a_long_log_is_kept(fake):
    log = b"libibverbs: Warning: no provider\n" + b"Decode batch\n" * 60_000 + b"KeyError: 1\n"
    fake.habits["decode-0"] = {"exit_status": 1, "log": log}
    with pytest.raises(RunError, match=r"(?s)KeyError: 1.*libibverbs: Warning"):
        fake.up()


@pytest.mark.parametrize(
    ("far_log", "blamed"),
    [
        ("", "decode-0 on b exited with status 1"),
        ("ValueError: too large", "decode-0.1 on c failed"),
    ],
)
def test_of_an_mpi_launch_the_host_with_the_error_is_named_and_no_dismissed_daemon(far_log, blamed):
    plan = plan_of(topology=TRTLLM, hosts="a,b,c")
    seen = {process.name: Observation("running") for process in plan.processes}
    seen["decode-0.1"] = Observation("exited", exit_status=0, ended_at=1)
    seen["decode-0"] = Observation("exited", exit_status=1, ended_at=2)
    logs = {
        "decode-0": "loading\nmpirun detected that one or more processes exited",
        "decode-0.1": far_log,
    }
    error = explain_deaths(plan, seen, logs)[0]
    assert (error.message.startswith(blamed), far_log in error.remedy) == (True, True)
