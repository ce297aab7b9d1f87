import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.store import DeploymentStore
from orchestrator.results.store.lock import hold_lock
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError, RunError
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.schema.cluster import Cluster
from tests.support.plans import plan_of
from tests.support.runs import point_with


def test_a_deployment_reads_back_as_it_was_saved(tmp_path):
    deployment = DeploymentRecord(
        "id", plan_of("decode.mtp=1"), Cluster(hosts="a,b"), "", simulated=True
    )
    DeploymentStore(tmp_path).save(deployment)
    assert DeploymentStore(tmp_path).get(deployment.key) == deployment


@pytest.mark.parametrize(
    ("text", "said"), [('{"format": 2}', "Upgrade"), ('{"form', "cannot be read")]
)
def test_a_record_that_cannot_be_read_is_reported_and_kept(tmp_path, text, said):
    (tmp_path / "deployments").mkdir()
    (path := tmp_path / "deployments" / "x.json").write_text(text)
    with pytest.raises(RunError, match=said):
        DeploymentStore(tmp_path).get("x")
    assert path.read_text() == text


def test_names_become_distinct_safe_file_names():
    names = [safe_file_name(name) for name in ("a/b", "a b", "a_b", "..", "-rf")]
    assert len(set(names)) == 5
    assert not any("/" in name or name[0] in ".-" for name in names)


def test_a_held_lock_names_its_owner(tmp_path):
    with hold_lock(tmp_path / "lock", "up"):
        with pytest.raises(RunError, match=f"orch up.*pid {os.getpid()}"):
            hold_lock(tmp_path / "lock", "down").__enter__()
        assert (tmp_path / "lock").exists()
    assert list(tmp_path.iterdir()) == []


def test_exactly_one_of_many_takes_over_a_dead_owners_lock(tmp_path):
    die = (
        "import os, pathlib, sys; from orchestrator.results.store.lock import hold_lock\n"
        "with hold_lock(pathlib.Path(sys.argv[1]), 'up'): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", die, tmp_path / "lock"], check=True)
    assert (tmp_path / "lock").exists()
    locks = [hold_lock(tmp_path / "lock", "down") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        attempts = [pool.submit(lock.__enter__) for lock in locks]
    assert [attempt.exception() for attempt in attempts].count(None) == 1


def test_a_lock_from_another_machine_holds_until_its_heartbeat_stops(tmp_path):
    owner = {"purpose": "up", "user": "u", "host": "other", "pid": 1, "born": 1, "since": "noon"}
    (tmp_path / "lock").mkdir()
    (record := tmp_path / "lock" / "token").write_text(json.dumps(owner))
    with pytest.raises(RunError, match="u@other"):
        hold_lock(tmp_path / "lock", "down").__enter__()
    os.utime(record, (time.time() - 121,) * 2)
    with hold_lock(tmp_path / "lock", "down"):
        assert not record.exists()


def test_results_are_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = RunFolder.create(None, "x"), RunFolder.create(None, "x")
    assert first.path != second.path
    first.write_point(point_with(), {})
    with pytest.raises(InputError, match="already holds results"):
        first.claim("sweep").__enter__()
