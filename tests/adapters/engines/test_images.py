"""Each shipped topology is compiled for what its images hold."""

import re

import pytest

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.engines.atom.settings import build_day
from orchestrator.adapters.frontends import frontend_of
from orchestrator.spec.loading.topology import shipped_topologies
from tests.support.plans import flags, plan_of, schedule_of

CLUSTER = {"interface": "eth0", "rdma_devices": ["rdma0", "rdma1"], "model_dir": "/data"}
KIMI, ATOM = "kimi-k2.5-vllm-disagg", "dsv4-pro-atom-disagg"
DEEPEP = "decode.flags.all2all-backend=deepep_low_latency"
# The routers take these out of the command line before they parse it.
WORKER_LISTS = {"prefill", "decode"}


def is_tagged(image, version):
    if day := build_day(image):
        return version.endswith(f".{day[2:]}")
    return bool(re.search(rf":v{re.escape(version)}(-|$)", image))


@pytest.mark.parametrize("name", shipped_topologies())
def test_a_shipped_image_is_of_the_catalog_that_has_all_its_flags(name):
    for plan in (step.plan for step in schedule_of(name, **CLUSTER).steps):
        engine = engine_for(plan.engine, plan.engine_version)
        assert engine.catalog.version == plan.engine_version
        for process in plan.processes:
            is_router = process.kind == "frontend"
            router = frontend_of(plan).catalog
            catalog = router if is_router else engine.catalog
            assert flags(process).keys() - WORKER_LISTS <= catalog.flags.keys()
            if process.image:
                is_shared = process.image == plan.ranks[0].image
                assert is_tagged(process.image, engine.version if is_shared else catalog.version)
        assert not {"router-not-in-image", "image-too-old"} & {d.code for d in plan.diagnostics}


def test_a_routers_own_image_runs_the_binary_and_anywhere_else_runs_the_package():
    frontend, router = frontend_of(plan := plan_of(topology=KIMI)), plan.router
    assert (router.image, router.argv[0]) == ("vllm/vllm-router:v0.1.17", "vllm-router")
    assert frontend.parser_command(router) == ("vllm-router", (*router.argv, "--help"))
    package = ("/env/python", "-m", "vllm_router.launch_router")
    for change, container in (("router.image=null", "docker"), ("mode=throughput", "none")):
        plan = plan_of(change, topology=KIMI, container=container, python="/env/python")
        assert plan.router.argv[:3] == package


@pytest.mark.parametrize(
    ("topology", "changes", "needed"),
    [
        ("dsr1-fp4-disagg", [], {"mori", "aiter"}),
        ("dsr1-fp8-h200", [], set()),
        ("dsr1-fp8-h200", ["server.parallel=DEP8", "flags.moe-a2a-backend=deepep"], {"deep_ep"}),
        ("smollm2-cpu-disagg", ["flags.disaggregation-transfer-backend=null"], {"mooncake"}),
        ("smollm2-cpu-disagg", ["flags.disaggregation-transfer-backend=nixl"], {"nixl"}),
        ("smollm2-cpu-vllm", [], {"nixl"}),
        ("smollm2-cpu-vllm", ["env.VLLM_CPU_OMP_THREADS_BIND=null"], set()),
        (KIMI, ["flags.moe-backend=aiter"], {"mori", "aiter"}),
        (KIMI, [DEEPEP], {"mori"}),
        (KIMI, [DEEPEP, "decode.parallel=DEP8"], {"mori", "deep_ep"}),
        ("dsv4-pro-atom", [], {"aiter"}),
        (ATOM, [], {"aiter", "mooncake"}),
        (ATOM, ["flags.kv-transfer-config.kv_connector=moriio"], {"aiter", "mori"}),
    ],
)  # fmt: skip
def test_a_group_needs_the_modules_of_the_backends_that_it_will_use(topology, changes, needed):
    plan = plan_of(*changes, topology=topology)
    modules = engine_for(plan.engine, plan.engine_version).needed_modules(plan.groups[-1])
    assert modules.keys() == needed
    assert all(modules.values())
