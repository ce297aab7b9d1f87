"""A dotted key at the top of a file means what it means in a variant and in --set."""

import pytest

from orchestrator.spec.loading.cluster import load_cluster
from orchestrator.spec.loading.suite import load_suite
from tests.support.plans import HEADLINE, errors_of, plan_of


def test_in_a_topology_and_in_the_file_that_it_extends(orch):
    orch.write("base.yaml", f"extends: {HEADLINE}\ndecode.workers: 2\ndecode: {{mtp: 1}}")
    path = orch.write("t.yaml", "extends: base.yaml\ndecode.env.A: 1\nsweep.isl: 512")
    changes = ("decode.workers=2", "decode.mtp=1", "decode.env.A=1", "sweep.isl=512")
    assert plan_of(topology=path).processes == plan_of(*changes).processes


def test_in_a_suite_and_in_a_cluster_file(orch):
    suite = orch.write("t.yaml", f"extends: {HEADLINE}\nmatrix.decode.mtp: [0, 1]")
    assert [entry.name for entry in load_suite(str(suite)).entries] == [
        "decode.mtp=0",
        "decode.mtp=1",
    ]
    cluster = orch.write("cluster.yaml", "hosts: a\nports.worker: 9000")
    assert load_cluster(cluster).spec.ports.worker == 9000


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("decode: {workers: 3}\ndecode.workers: 2", "t.yaml:3: decode.workers: is given twice"),
        ("decode.wrokers: 2", 't.yaml:2: decode.wrokers: is not a known key\n  Did you mean "wor'),
    ],
)
def test_a_mistake_names_its_line(orch, lines, said):
    assert said in str(errors_of(topology=orch.write("t.yaml", f"extends: {HEADLINE}\n{lines}"))[0])
