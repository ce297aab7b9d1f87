"""Following a job, against an scontrol that gives one answer after another."""

import os

import pytest

from orchestrator.deploy.allocations.sbatch import follow
from orchestrator.deploy.allocations.slurm import SlurmAllocation
from orchestrator.progress.reporter import Reporter
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.schema.cluster import Cluster

AWAY = "echo 'slurm_load_jobs error: Unable to contact slurm controller (connect failure)'; false"
FORGOTTEN = "echo 'slurm_load_jobs error: Invalid job id specified'; false"


def job(state, more=""):
    return f"echo 'JobId=7 UserId=me(1) JobState={state} {more} Comment= JobState=FAILED'"


@pytest.fixture
def answers(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def give(*lines, sacct="false"):
        (tmp_path / "answers").write_text("\n".join(lines))
        scontrol = f"""
            [ "$2" = config ] && exit
            cd {tmp_path}; answer=$(head -n 1 answers); sed -i 1d answers; eval "$answer"
        """
        for name, text in {"scontrol": scontrol, "sacct": sacct}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
            (tmp_path / name).chmod(0o755)

    return give


def test_waiting_outlasts_the_controllers_absence_and_a_requeue(answers, tmp_path):
    answers(AWAY, job("REQUEUE_HOLD"), job("FAILED", "ExitCode=3:0"))
    assert follow(7, tmp_path, Reporter(None)) == 3


def test_a_job_that_was_forgotten_meanwhile_is_looked_up_in_the_accounts(answers, tmp_path):
    answers(FORGOTTEN, sacct="echo 'COMPLETED|0:0'")
    assert follow(7, tmp_path, Reporter(None)) == 0
    answers(FORGOTTEN)
    with pytest.raises(RunError, match="no longer has its exit status"):
        follow(7, tmp_path, Reporter(None))


@pytest.mark.parametrize(
    ("answer", "has_ended"),
    [
        (job("SIGNALING"), False),
        (AWAY, False),
        (job("RUNNING", "Restarts=1 NodeList=gpu[1-2]"), False),
        (job("RUNNING", "Restarts=1 NodeList=gpu[2-3]"), True),
        (job("PENDING", "Restarts=1 NodeList=(null)"), True),
        (job("COMPLETING"), True),
        (FORGOTTEN, True),
    ],
)
def test_a_deployment_has_ended_once_its_job_has_lost_its_nodes(answers, answer, has_ended):
    answers(answer)
    cluster = Cluster(hosts="gpu[1-2]", slurm_job=7, slurm_cluster="None at None:None")
    assert SlurmAllocation(cluster).has_ended() == has_ended
