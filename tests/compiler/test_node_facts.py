import pytest

from orchestrator.adapters.containers import runtime_for
from orchestrator.compiler.differences import launch_differences
from orchestrator.results import RunRecord
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.plan.facts import NodeFacts
from orchestrator.spec.schema.cluster import Cluster
from tests.support.plans import plan_of, process
from tests.support.surveys import survey_of

MTP, WIDE = {"topology": "dsr1-fp4-disagg-mtp"}, "decode.parallel=DEP16"


def fit(node, *overrides, topology="dsr1-fp4-disagg", **keys):
    plan = plan_of(*overrides, topology=topology, **keys)
    surveys = {host: survey_of(**(node(host) if callable(node) else node)) for host in plan.hosts}
    facts = NodeFacts(hosts={host: survey.host_facts for host, survey in surveys.items()})
    found = plan_of(*overrides, topology=topology, facts=facts, **keys)
    assert launch_differences(plan, found) == []
    return found


def launch(node, container, *, topology="dsr1-fp4-disagg", **keys):
    keys |= {"container": container, "model_dir": "/data", "image_dir": "/images"}
    plan = fit(node, topology=topology, **keys)
    runtime = runtime_for(container, Cluster(**keys), plan.image)
    return runtime.launch(process(plan, "decode-0"), plan.model, "id")


def test_each_rank_of_a_worker_of_several_nodes_names_its_own_nodes_interface():
    plan = fit(lambda host: {"interface": f"eth{host[-1]}"}, WIDE)
    assert [p.env.get("GLOO_SOCKET_IFNAME") for p in plan.ranks] == [None, "eth2", "eth3"]
    assert plan.ranks[2].env["NCCL_SOCKET_IFNAME"] == "eth3"


def test_an_interface_that_the_user_set_or_removed_stays_so():
    own = ("env.GLOO_SOCKET_IFNAME=bond0", "env.NCCL_SOCKET_IFNAME=null")
    env = fit({"interface": "eth0"}, WIDE, *own).ranks[1].env
    assert (env["GLOO_SOCKET_IFNAME"], env.get("NCCL_SOCKET_IFNAME")) == ("bond0", None)


def test_workers_of_one_node_with_no_container_are_left_as_they_were_compiled():
    node = {"interface": "eth0", "hub_home": "/hf", "hub_variables": ["HF_TOKEN"]}
    node |= {"gpus_inside": [4, 5], "gpus_outside": [4, 5]}
    assert fit(node, container="none").processes == plan_of(container="none").processes


@pytest.mark.parametrize(
    ("container", "inside", "mask"),
    [("docker", [0, 1], "4,5"), ("apptainer", [0, 1], None), ("apptainer", [4, 5], "4,5")],
)
def test_a_container_gets_only_the_jobs_gpus(container, inside, mask):
    node = {"gpus_inside": inside, "gpus_outside": [4, 5]}
    plan = fit(node, container=container, image_dir="/images")
    assert plan.ranks[0].env.get("ROCR_VISIBLE_DEVICES") == mask


def test_a_packed_workers_own_mask_counts_within_the_jobs_gpus():
    small = ("packing=true", "prefill.parallel=TP2", "decode.parallel=TP2", "image=i")
    plan = fit({"gpus_outside": [4, 5, 6, 7]}, *small, topology="smollm2-cpu-vllm", gpu_arch="h100")
    assert [p.env["CUDA_VISIBLE_DEVICES"] for p in plan.ranks] == ["4,5,6,7", "6,7"]


def test_what_a_models_links_lead_to_is_mounted_unless_it_already_is():
    targets = {"/blobs": "/hub/blobs", "/models/blobs": "/data/blobs", "/mine/a": "/mine/a"}
    argv = launch({"link_targets": targets}, "docker", mounts=["/mine"]).argv
    assert [word for word in argv if "readonly" in word] == [
        "type=bind,source=/hub/blobs,target=/blobs,readonly"
    ]


def test_the_nodes_token_reaches_every_runtime_by_name():
    node = {"hub_variables": ["HF_TOKEN"]}
    assert "--env HF_TOKEN " in " ".join(launch(node, "docker").argv)
    assert "--preserve-env=HF_TOKEN" in launch(node, "docker", sudo=True, **MTP).argv
    assert "HF_TOKEN" not in " ".join(launch(node, "docker", sudo=True).argv)
    assert launch(node, "apptainer").copied_env == {"APPTAINERENV_HF_TOKEN": "HF_TOKEN"}
    assert launch(node, "pyxis").client_env.endswith("|HF_TOKEN")


@pytest.mark.parametrize(
    ("container", "variables", "keys", "source"),
    [
        ("docker", [], MTP, "type=volume,source=orch-huggingface"),
        ("docker", ["HF_HOME"], MTP, "type=bind,source=/hf"),
        ("podman", [], MTP, "type=bind,source=/hf"),
        ("docker", [], {}, None),
        ("docker", [], MTP | {"mounts": ["/hub:/root/.cache/huggingface"]}, None),
        ("docker", [], MTP | {"env": {"HF_HOME": "/models/hub"}}, None),
    ],
)
def test_a_worker_that_downloads_has_a_cache_that_outlives_it(container, variables, keys, source):
    argv = launch({"hub_home": "/hf", "hub_variables": variables}, container, **keys).argv
    assert [word for word in argv if "/orch-huggingface" in word] == (
        [f"{source},target=/orch-huggingface", "HF_HOME=/orch-huggingface"] if source else []
    )


DETECTED = NodeFacts(
    gpu_arch="gfx950", rdma_devices=("ionic_0", "ionic_1"), traffic_class={"MORI_RDMA_TC": "104"}
)
FOR_ONE_GPU = "cases=[{when: {gpu_arch: gfx950}, env: {TUNED: 1}}]"


def test_what_the_cluster_file_says_beats_what_is_detected():
    env = plan_of(FOR_ONE_GPU, facts=DETECTED).ranks[0].env
    assert (env["NCCL_IB_HCA"], env["MORI_RDMA_TC"], env["TUNED"]) == (
        "=ionic_0,ionic_1",
        "104",
        "1",
    )
    stated = {"gpu_arch": "gfx942", "rdma_devices": [], "env": {"MORI_RDMA_TC": "96"}}
    env = plan_of(FOR_ONE_GPU, facts=DETECTED, **stated).ranks[0].env
    assert (env.get("NCCL_IB_HCA"), env["MORI_RDMA_TC"], env.get("TUNED")) == (None, "96", None)


def test_a_topology_is_compared_with_a_run_on_the_hardware_that_the_run_had(tmp_path):
    ran = plan_of(FOR_ONE_GPU, facts=DETECTED)
    assert launch_differences(ran, plan_of(FOR_ONE_GPU))
    folder = RunFolder(tmp_path)
    folder.write_run(RunRecord(ran.name, ran.url, ran.served_as, False, ran.sweep, ran))
    hardware = "gpu_arch: gfx950\nrdma_devices: [ionic_0, ionic_1]\n"
    folder.cluster.write_text(hardware + "container_args: [!env NOT_SET]\n")
    facts = folder.read_node_facts()
    assert launch_differences(ran, plan_of(FOR_ONE_GPU, facts=facts)) == []
    assert len(launch_differences(ran, plan_of(facts=facts))) == 2
    folder.cluster.write_text("[")
    assert folder.read_node_facts().gpu_arch is None
