import pytest

from orchestrator.node.agent.checkpoints import link_targets
from orchestrator.node.agent.devices import gpu_order, rdma_devices
from orchestrator.node.agent.network import interface_of


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_amd_gpus_are_in_the_order_of_their_kfd_nodes_with_gaps_for_hidden_ones(tmp_path):
    gpu = "simd_count 1024\nlocation_id {}\ndomain 0\n".format
    nodes = {0: "cpu_cores_count 64\nsimd_count 0\n", 2: gpu(0x7500), 3: "", 10: gpu(0x0509)}
    write(tmp_path, {f"{node}/properties": text for node, text in nodes.items()})
    assert gpu_order(tmp_path, tmp_path / "none") == ["0000:75:00.0", "", "0000:05:01.1"]


def test_an_rdma_devices_link_is_that_of_its_active_port(tmp_path):
    port = {"state": "4: ACTIVE\n", "rate": "2.5 Gb/sec (1X SDR)\n", "link_layer": "InfiniBand\n"}
    write(tmp_path / "a/ports", {"1/state": "1: DOWN\n"} | {f"2/{k}": v for k, v in port.items()})
    assert rdma_devices(tmp_path) == {
        "a": {"is_active": True, "link_layer": "InfiniBand", "rate": 2.5, "driver": ""}
    }


@pytest.mark.parametrize(("address", "name"), [("127.0.1.1", "lo"), ("240.0.0.1", None)])
def test_the_interface_of_an_address(address, name):
    assert interface_of(address) == name


def test_the_links_of_a_model_in_the_hub_cache_are_followed_as_a_container_would(tmp_path):
    write(tmp_path, {"hub/m/blobs/1": "", "elsewhere/vocabulary": ""})
    (snapshot := tmp_path / "hub/m/snapshots/abc").mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/1")
    (snapshot / "dangling.json").symlink_to("../../nothing")
    (snapshot / "tokenizer.json").symlink_to(other := tmp_path / "elsewhere/vocabulary")
    (linked := tmp_path / "m").symlink_to("hub/m/snapshots/abc")
    blobs, same = str(tmp_path / "hub/m/blobs"), {str(other): str(other)}

    assert link_targets(str(snapshot), str(snapshot)) == {blobs: blobs} | same
    assert link_targets(str(snapshot), "/models/abc") == {"/blobs": blobs} | same
    assert link_targets(str(linked), "/models/m") == same | {
        "/models/hub/m/snapshots/abc": str(snapshot),
        "/models/hub/m/blobs": blobs,
    }
