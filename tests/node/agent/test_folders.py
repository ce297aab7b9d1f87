import os

import pytest

from orchestrator.node.agent.commands import RefusedError
from orchestrator.node.agent.folders import claim, release


def owners(tmp_path, *names):
    folders = [tmp_path / "deployment" / name for name in names]
    for folder in folders:
        folder.mkdir(parents=True)
    return folders


def test_a_shared_folder_goes_with_its_last_process_and_a_lost_one_does_not_hold_it(tmp_path):
    first, second, lost = owners(tmp_path, "a", "b", "c")
    shared = tmp_path / "shared"
    for owner in (first, second, lost):
        claim(owner, [str(shared)], {str(shared / "config.yaml"): "é: 1"})
    assert shared.stat().st_mode & 0o777 == 0o700
    lost.rename(tmp_path / "gone")
    release(first)
    assert (shared / "config.yaml").read_bytes() == "é: 1".encode()
    release(second)
    assert not shared.exists()


@pytest.mark.parametrize("planted", ["link", "open folder"])
def test_a_folder_that_somebody_else_could_change_is_refused_and_kept(tmp_path, planted):
    (owner,), theirs, path = owners(tmp_path, "a"), tmp_path / "theirs", tmp_path / "guessed"
    theirs.mkdir()
    if planted == "link":
        path.symlink_to(theirs)
    else:
        theirs.rename(path).chmod(0o777)
    with pytest.raises(RefusedError, match="only you can write to"):
        claim(owner, [str(path)], {str(path / "file"): ""})
    release(owner)
    assert os.listdir(path) == []
