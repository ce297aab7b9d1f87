import pytest

from orchestrator.adapters.engines import ENGINES
from orchestrator.compiler.node_facts import add_hardware
from orchestrator.deploy.doctor.checks import (
    Needs,
    judge_send_queue,
    judge_survey,
    judge_traffic_class,
)
from orchestrator.deploy.doctor.fabric import RdmaDevice, fabric_of, lossless_class
from orchestrator.deploy.doctor.survey import common_hardware
from orchestrator.spec.loading.cluster import load_cluster
from orchestrator.spec.schema.cluster import Cluster
from tests.support.node import QOS
from tests.support.plans import plan_of
from tests.support.surveys import survey_of

UP, DOWN = RdmaDevice(True), RdmaDevice(False)
FAST, SLOW = RdmaDevice(True, "InfiniBand", 400), RdmaDevice(True, "Ethernet", 100)


def qos(no_drop, dscps, shares):
    lines = [f"    DSCP     : {listed} ==> priority : {p}" for p, listed in dscps.items()]
    lines += [f"    PFC no-drop priorities    : {no_drop}"]
    return "\n".join(
        lines + [f"    {p}      DWRR      {share}     N/A" for p, share in shares.items()]
    )


@pytest.mark.parametrize(
    ("printed", "traffic_class", "level"),
    [
        (QOS, "104", "3"),
        (qos("0,3", {0: "0-25, 27-63", 3: "26"}, {0: 10, 3: 90}), "104", "3"),
        (qos("0,3", {0: "0-25, 27-63", 3: "26"}, {}), "104", "3"),
        (qos("0,3", {0: "0-9, 24, 46", 3: "26"}, {0: 90, 3: 10}), "96", "0"),
        (qos("3", {3: "10, 24-31"}, {3: 99}), "104", "3"),
    ],
)
def test_the_class_is_that_of_the_no_drop_priority_with_most_bandwidth(
    printed, traffic_class, level
):
    found = lossless_class(printed)
    assert (found["MORI_RDMA_TC"], found["MORI_IO_SL"]) == (traffic_class, level)


def test_a_plan_that_needs_moris_module_gets_the_class_with_no_mori_variable(monkeypatch):
    def env(**facts):
        return plan_of(topology="smollm2-cpu-vllm", **facts).ranks[0].env

    facts = common_hardware([survey_of(qos=QOS)])
    assert env(facts=facts) == env()
    monkeypatch.setattr(ENGINES["vllm"], "needed_modules", lambda *_: {"mori.io": "a connector"})
    assert env(facts=facts)["MORI_IO_TC"] == "104"


def test_nicctls_failure_is_told_only_where_its_nics_may_be():
    def warnings(driver):
        node = survey_of(
            qos="No AMD NICs detected", rdma={"rdma0": RdmaDevice(True, driver=driver)}
        )
        return [check.detail for check in judge_traffic_class(node)]

    assert warnings("ionic")[0].endswith("gave none: No AMD NICs detected")
    assert warnings("bnxt_en") == []


def test_the_fabric_is_the_like_devices_with_most_bandwidth():
    mixed = {"mlx5_0": FAST, "mlx5_10": FAST, "mlx5_1": SLOW, "mlx5_2": SLOW, "mlx5_3": SLOW}
    assert fabric_of(mixed | {"mlx5_4": RdmaDevice(True, "Ethernet", 400)}) == ["mlx5_0", "mlx5_10"]
    checks = judge_survey(
        survey_of(rdma=mixed), Needs((), ["mlx5_0", "mlx5_1"], 0, True), Cluster()
    )
    assert [check.detail for check in checks if check.status == "warning"] == [
        "mlx5_1 is 100 Gb/s Ethernet, and mlx5_0 is 400 Gb/s InfiniBand"
    ]


def test_the_fabric_is_filled_in_only_if_all_nodes_agree():
    def detected(*nodes):
        return add_hardware(load_cluster(None), common_hardware(nodes)).spec.rdma_devices

    usual = survey_of(rdma={"mlx5_0": UP, "ionic_10": UP, "ionic_2": UP, "ionic_3": DOWN})
    assert detected(usual, usual) == ["ionic_2", "ionic_10"]
    assert detected(usual, survey_of(rdma={"mlx5_0": UP})) == []


@pytest.mark.parametrize(
    ("driver", "depth", "warnings"),
    [("bnxt_en", 16384, 1), ("bnxt_en", 4096, 0), ("ionic", 16384, 0)],
)
def test_a_renamed_broadcom_nic_is_known_by_its_driver(driver, depth, warnings):
    node = survey_of(rdma={"rdma0": RdmaDevice(True, driver=driver)})
    ranks = plan_of(f"env.MORI_IO_QP_MAX_SEND_WR={depth}").ranks
    assert len(list(judge_send_queue(node, ["rdma0"], ranks))) == warnings
