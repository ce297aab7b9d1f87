"""A simulated deployment inside real Apptainer."""

import os

import psutil

from tests.support.cli import SHORT
from tests.support.plans import HEADLINE
from tests.support.system import require

AWKWARD = 'it\'s $HOME `id` "a,b"\n\\'


def test_it_serves_from_inside_the_image_with_its_values_intact(orch):
    require("apptainer")
    # The smallest image: an empty root, with this machine's programs mounted into it.
    image = orch.write("image/only-in-the-image", "").parent
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    for name in ("usr", "etc", "proc", "sys", "dev", "tmp", "var/tmp"):
        (image / name).mkdir(parents=True)
    options = {"mounts": ["/usr:ro", "/etc:ro"], "container_args": ["--no-privs"]}
    orch.write_cluster(container="apptainer", env={"AWKWARD": AWKWARD}, **options)

    assert (
        "there is no /nowhere"
        in orch("up", HEADLINE, "--sim", "--set", "image=/nowhere", code=1).err
    )
    orch("up", HEADLINE, "--sim", "--set", f"image={image}")
    engine = psutil.Process(orch.status()["decode-0"]["pid"])
    assert "orchestrator.simulator" in engine.cmdline()
    assert os.path.exists(f"/proc/{engine.pid}/root/only-in-the-image")
    assert engine.environ()["AWKWARD"] == AWKWARD
    assert "80/80" in orch("sweep", "--conc", "8", *SHORT).out
    orch("down")
    assert orch.processes() == []
