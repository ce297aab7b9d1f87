"""The cluster's network reaches every library that reads it, and connections outlast their use."""

import pytest

from orchestrator.compiler.differences import launch_differences
from tests.support.plans import HEADLINE, flags, plan_of

FABRIC = {"interface": "eth0", "rdma_devices": ["mlx5_1", "mlx5_2"]}
KIMI, ATOM, NIXL = "kimi-k2.5-vllm-disagg", "dsv4-pro-atom-disagg", "smollm2-cpu-vllm"
SGLANG_NIXL = "flags.disaggregation-transfer-backend=nixl"
AIPERF_POOLS_FOR = 300


def env_of(topology, *changes, **cluster):
    return plan_of(*changes, topology=topology, **FABRIC | cluster).ranks[-1].env


@pytest.mark.parametrize(
    "given", [(HEADLINE,), (KIMI,), (ATOM, "flags.kv-transfer-config.kv_connector=moriio")]
)
def test_mori_and_nccl_get_exactly_the_clusters_devices_and_interface(given):
    env = env_of(*given)
    assert (env["MORI_RDMA_DEVICES"], env["NCCL_IB_HCA"]) == ("mlx5_1,mlx5_2", "=mlx5_1,mlx5_2")
    assert {env[f"{name}_SOCKET_IFNAME"] for name in ("GLOO", "NCCL", "MORI")} == {"eth0"}


@pytest.mark.parametrize("topology", ["dsr1-fp8-h200", NIXL, ATOM])
def test_a_worker_without_mori_gets_none_of_its_variables(topology):
    assert not [name for name in env_of(topology) if name.startswith("MORI_")]


@pytest.mark.parametrize(
    ("given", "devices"),
    [
        ((KIMI, "flags.kv-transfer-config=null"), "mlx5_1:1,mlx5_2:1"),
        ((KIMI, "flags.kv-transfer-config=null", "env.UCX_NET_DEVICES=all"), "all"),
        ((KIMI, "flags.kv-transfer-config=null", "env.UCX_TLS=tcp"), None),
        ((KIMI,), None),
        ((HEADLINE, SGLANG_NIXL), "mlx5_1:1,mlx5_2:1"),
        (("dsr1-fp4-disagg-sglang1", SGLANG_NIXL), None),
    ],
)
def test_nixl_gets_the_devices_unless_something_else_chooses_them(given, devices):
    assert env_of(*given).get("UCX_NET_DEVICES") == devices


def test_a_topology_can_remove_what_is_added():
    assert "MORI_RDMA_DEVICES" not in env_of(KIMI, "env.MORI_RDMA_DEVICES=null")


def test_a_run_from_before_nccl_matched_whole_names_is_the_same_launch():
    earlier = plan_of("env.NCCL_IB_HCA=mlx5_1,mlx5_2", **FABRIC)
    assert launch_differences(earlier, plan_of(**FABRIC)) == []
    assert launch_differences(plan_of("env.NCCL_IB_HCA=mlx5_1", **FABRIC), plan_of(**FABRIC))


def test_an_engine_keeps_an_idle_connection_for_longer_than_its_clients_reuse_one():
    atom = plan_of("engine_version=0.1.6", "image=rocm/atom-dev:latest", topology=ATOM).ranks[0]
    kept = (
        env_of(HEADLINE)["SGLANG_TIMEOUT_KEEP_ALIVE"],
        env_of(KIMI)["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"],
        flags(atom)["timeout-keep-alive"],
    )
    assert min(map(int, kept)) > AIPERF_POOLS_FOR


@pytest.mark.parametrize("topology", [HEADLINE, KIMI, ATOM])
def test_a_router_lets_a_stream_run_for_a_day_unless_it_is_told_otherwise(topology):
    for changes, seconds in (([], "86400"), (["router.flags.request-timeout-secs=60"], "60")):
        assert flags(plan_of(*changes, topology=topology).router)["request-timeout-secs"] == seconds


def test_vllm_does_not_give_up_on_a_load_before_orch_does():
    plan = plan_of(topology=NIXL)
    assert int(plan.ranks[0].env["VLLM_ENGINE_READY_TIMEOUT_S"]) > plan.startup_timeout
