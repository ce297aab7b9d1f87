"""No command replaces a file that orch did not write."""

import pytest

from orchestrator.results.store.run_folder import RunFolder
from tests.support.plans import HEADLINE
from tests.support.runs import write_run

MINE = f"extends: {HEADLINE}  # my own notes\n"


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("exp/topology.yaml", "run exp/topology.yaml --sim --out exp"),
        ("exp/topology.yaml", "submit exp/topology.yaml --out exp"),
        ("exp/cluster.yaml", f"run {HEADLINE} --sim --out exp"),
        ("exp/run.json", f"run {HEADLINE} --sim --out exp --resume"),
        ("exp/run.json", "sweep --url http://127.0.0.1:9 --model m --conc 1 --out exp"),
        ("exp/job.sbatch", f"submit {HEADLINE} --out exp"),
        ("exp/router.sh", f"plan {HEADLINE} --emit exp"),
        ("exp/points.csv", "export run --out exp"),
        ("exp/index.html", "report run --out exp/index.html"),
        ("run/report.html", "report run"),
    ],
)
def test_it_is_refused_before_anything_is_written(orch, file, command):
    write_run(orch.folder / "run", [{}])
    path = orch.write(file, MINE)
    before = set(path.parent.iterdir())
    assert f"{path.name}, which orch did not write" in orch(*command.split(), code=2).err
    assert (path.read_text(), set(path.parent.iterdir())) == (MINE, before)


@pytest.mark.parametrize("command", ["report run", "export run", f"plan {HEADLINE} --emit exp"])
def test_its_own_files_are_replaced(orch, command):
    write_run(orch.folder / "run", [{}])
    assert orch(*command.split()) == orch(*command.split())


@pytest.mark.parametrize(
    ("file", "purpose"), [("job.sbatch", "run"), ("cluster.yaml", "sweep --url")]
)
def test_a_file_that_the_command_does_not_write_is_no_obstacle(orch, file, purpose):
    path = orch.write(file, MINE)
    with RunFolder(orch.folder).claim(purpose):
        assert path.read_text() == MINE
