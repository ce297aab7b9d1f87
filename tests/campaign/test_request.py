"""What a run's folder remembers of its command, for --resume."""

from dataclasses import replace

import pytest

from orchestrator.api.arguments import inputs_from
from orchestrator.campaign.request import RunRequest
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.assets import TOPOLOGIES
from tests.support.runs import write_run

SUITE = "extends: dsr1-fp4-disagg-tp8\nvariants: [{name: a}, {name: b, decode: {mtp: 1}}]"


@pytest.fixture
def save(orch):
    def save(**keywords):
        cluster = orch.write("cluster.yaml", "hosts: old[1-2]")
        inputs = inputs_from(orch.write("t.yaml", SUITE), cluster=cluster, **keywords)
        inputs.load_suite()
        RunRequest(inputs, simulated=True).save(folder := RunFolder(orch.folder / "run"))
        return folder

    return save


def test_a_suite_refuses_another_launch_before_it_runs_or_stores_anything(orch, save):
    folder = save()
    stored = folder.request.read_bytes()
    write_run(folder.path / "a", [{}])
    other = ("--set", "router.flags.policy=round_robin")
    assert (
        "--policy random -> round_robin"
        in orch("run", "--resume", "--out", "run", *other, code=2).err
    )
    assert folder.request.read_bytes() == stored


def test_a_cluster_that_is_named_again_is_read_again(orch, save):
    inputs = RunRequest.load(save().path).inputs
    path = orch.write("cluster.yaml", "hosts: new[1-2]")
    assert inputs.load_cluster().spec.hosts == ["old1", "old2"]
    assert inputs.on_cluster(path).load_cluster().spec.hosts == ["new1", "new2"]


def test_a_request_that_another_installation_stored_uses_the_stored_shipped_files(save):
    folder = save()
    stored = folder.request.read_text()
    assert str(TOPOLOGIES) in stored
    moved = stored.replace(str(TOPOLOGIES), "/elsewhere/orchestrator/shipped/topologies")
    folder.request.write_text(moved.replace('"=TP8"', '"=TP4"'))
    for _ in range(2):  # Resuming stores the request again.
        request = RunRequest.load(folder.path)
        suite, _ = request.load_suite()
        assert [str(entry.topology.spec.decode.parallel) for entry in suite.entries] == ["TP4"] * 2
        request.save(folder)


def test_resuming_one_entry_does_not_narrow_the_suite(save):
    request = RunRequest.load((folder := save()).path)
    replace(request, inputs=replace(request.inputs, entry="a")).save(folder)
    assert RunRequest.load(folder.path).inputs.entry is None


def test_a_secret_is_neither_stored_nor_tied_to_a_variable_that_equals_it(save, monkeypatch):
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "plainword")
    words = ["--api-key", "hunter2-x9", "--api-key=hunter3-x9", "--workers", "4"]
    stored = save(
        set={"sweep.aiperf_args": words, "flags.api-key": "plainword"}
    ).request.read_text()
    assert [text for text in ("hunter", "plainword", "CONDA") if text in stored] == []
    assert "--workers" in stored
