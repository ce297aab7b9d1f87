import pytest

from orchestrator.node.agent.checkpoints import check_model_files
from tests.support.node import write_model


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model-1.safetensors", b"<html>401 Unauthorized</html>"),
        ("model-1.safetensors", bytes(4096)),
        ("model-1.safetensors", (4096).to_bytes(8, "little") + b'{"layer'),
        ("model-1.safetensors", b"version https://git-lfs.github.com/spec/v1"),
        ("model.safetensors.index.json", b'{"weight_map": {"a'),
    ],
)
def test_a_file_that_is_not_whole_is_found(tmp_path, name, content):
    folder = write_model(tmp_path)
    assert check_model_files(folder)["short"] == []
    (folder / name).write_bytes(content)
    assert len(check_model_files(folder)["short"]) == 1


def test_a_missing_shard_is_found_without_the_index(tmp_path):
    folder = write_model(tmp_path)
    (folder / "model.safetensors.index.json").unlink()
    for old, new in ((1, 1), (2, 3)):
        (folder / f"model-{old}.safetensors").rename(folder / f"m-0000{new}-of-00003.safetensors")
    assert check_model_files(folder)["missing"] == ["m-00002-of-00003.safetensors"]
