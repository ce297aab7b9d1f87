"""With `packing: gpu`, prefill and decode run on the same GPUs."""

import pytest

from tests.support.plans import UNSIZED, errors_of, flags, plan_of, process
from tests.support.runs import point_with

ONE_GPU = {"hosts": ["node1"], "gpus_per_node": 1}


@pytest.fixture
def small(tmp_path):
    def write(engine="sglang"):
        path = tmp_path / "small.yaml"
        path.write_text(
            f"{{engine: {engine}, model: m, prefill: {{parallel: TP1}}, decode: {{parallel: TP1}}}}"
        )
        return path

    return write


@pytest.mark.parametrize(
    ("engine", "flag"), [("sglang", "mem-fraction-static"), ("vllm", "gpu-memory-utilization")]
)
def test_both_roles_fit_one_gpu_and_load_one_after_the_other(small, engine, flag):
    plan = plan_of("packing=gpu", topology=small(engine), **ONE_GPU)
    prefill, decode = process(plan, "prefill-0"), process(plan, "decode-0")
    assert (prefill.host, prefill.gpus) == (decode.host, decode.gpus) == ("node1", (0,))
    assert set(prefill.ports.values()).isdisjoint(decode.ports.values())
    assert flags(prefill)[flag] == flags(decode)[flag] == "0.4"
    assert [[p.name for p in wave] for wave in plan.waves[:2]] == [["prefill-0"], ["decode-0"]]
    assert plan.shared_gpus == 1
    assert [diagnostic.code for diagnostic in plan.diagnostics] == ["model-unchecked"]


def test_workers_of_one_role_never_share_a_gpu(small):
    plan = plan_of("packing=gpu", "decode.workers=3", topology=small(), gpus_per_node=2)
    places = [(rank.host, *rank.gpus) for rank in plan.ranks]
    assert places == [("host-1", 0), ("host-1", 0), ("host-1", 1), ("host-2", 0)]
    assert [rank.after for rank in plan.ranks] == [(), ("prefill-0",), (), ()]


@pytest.mark.parametrize("packing", ["false", "true"])
@pytest.mark.parametrize("pins", [[], ["prefill.hosts=node1", "decode.hosts=node1"]])
def test_the_advice_for_too_few_gpus_is_a_packing_that_works(small, packing, pins):
    (error,) = errors_of(f"packing={packing}", *pins, topology=small(), **ONE_GPU)
    assert "packing: gpu" in error.remedy
    assert "packing: true" not in error.remedy
    assert plan_of("packing=gpu", *pins, topology=small(), **ONE_GPU).hosts == ["node1"]


def test_a_prefill_that_takes_most_of_the_memory_is_flagged():
    def codes(*changes):
        plan = plan_of("packing=gpu", UNSIZED, *changes, topology="dsr1-fp4-disagg-tp8")
        return [diagnostic.code for diagnostic in plan.diagnostics]

    assert "shared-gpu-memory" in codes()
    assert "shared-gpu-memory" not in codes("prefill.flags.mem-fraction-static=0.4")
    assert "shared-gpu-memory" not in codes("prefill.limits.max_total_tokens=65536")


def test_a_shared_gpu_counts_once():
    point = point_with(gpus={"prefill": 1, "decode": 1}, shared_gpus=1, total_token_throughput=90)
    assert point.figure("tput_per_gpu") == 90
