"""The one path from a request to stored points, against a small real server."""

import pytest

from orchestrator.bench.server import foreign_server
from orchestrator.bench.sweep import MissingPoints, run_sweep
from orchestrator.progress.reporter import Reporter
from orchestrator.results.schema.point import Slot
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.sweep import Sweep
from tests.support.odd_servers import Sound, serving
from tests.support.runs import point_with

SWEEP = Sweep(
    isl=16,
    osl=4,
    concurrency=[1, 2],
    num_prompts=4,
    warmups=0,
    tokenizer="simulated",
    canary={"questions": [{"ask": "Where?", "answer": "Paris"}]},
)


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def backend():
    with serving(Sound) as backend:
        yield backend


@pytest.fixture
def server(backend):
    return foreign_server(backend.url, "m", None, Cluster())


def test_a_second_sweep_measures_only_the_points_that_the_folder_lacks(server, folder):
    run_sweep(server, SWEEP.model_copy(update={"concurrency": [1]}), folder, Reporter())
    (first,) = folder.read_points()
    run_sweep(server, SWEEP, folder, Reporter())
    points = folder.read_points()
    assert (points[0], [point.max_concurrency for point in points]) == (first, [1, 2])


def test_a_chooser_picks_each_point_after_the_one_before_is_stored(server, folder):
    slots = [Slot(3, 0, 1), Slot(3, 200, 1)]
    stored_when_asked, seen = [], []

    class Chooser:
        def next_slot(self):
            stored_when_asked.append(len(folder.read_points()))
            return slots[len(seen)] if len(seen) < len(slots) else None

        def measured(self, point):
            seen.append(point.slot)

    run_sweep(server, SWEEP, folder, Reporter(), chooser=Chooser())
    assert (seen, stored_when_asked) == (slots, [0, 1, 2])
    assert [point.request_rate for point in folder.read_points()] == ["inf", 200]


def test_a_sweep_that_cannot_work_sends_and_stores_nothing(backend, server, folder):
    with pytest.raises(InputError, match="is too short, because"):
        run_sweep(server, SWEEP.model_copy(update={"shared_prefix": 16}), folder, Reporter())
    assert (backend.prompts, folder.has_run) == ([], False)


def test_an_invalid_point_is_not_tried_again_until_the_workers_are_restarted(folder):
    def slots_tried(chooser):
        tried = []
        while slot := chooser.next_slot():
            tried.append(slot.concurrency)
            verdict = "invalid" if slot.concurrency == 1 else "valid"
            point = point_with(max_concurrency=slot.concurrency, verdict=verdict)
            folder.write_point(point, {})
            chooser.measured(point)
        return tried

    assert slots_tried(MissingPoints(SWEEP, folder)) == [1, 2]
    assert slots_tried(MissingPoints(SWEEP, folder)) == [1]
    assert slots_tried(MissingPoints(SWEEP, folder, skipped={1})) == []
