import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest

from orchestrator.deploy.doctor import inside
from orchestrator.deploy.doctor.software import Contents, judge_contents, judge_engine
from tests.support.system import require

# It lists two devices, of which only the first opens.
VERBS = """
#include <errno.h>
static char *devices[] = {"rdma0", "rdma1", 0};
char **ibv_get_device_list(int *count) { *count = 2; return devices; }
char *ibv_get_device_name(char *device) { return device; }
void *ibv_open_device(char *device) { errno = EPERM; return device == devices[0] ? device : 0; }
int ibv_close_device(void *context) { return 0; }
"""


def checks(place, modules=None, folder=None, devices=(), files=()):
    wanted = Contents(modules or {}, folder, devices, files)
    question = json.dumps(asdict(wanted))
    env = os.environ | {"PYTHONPATH": str(place), "LD_LIBRARY_PATH": str(place)}
    output = subprocess.check_output(
        [sys.executable, "-P", inside.__file__, question], env=env, text=True
    )
    return [check[1:3] for check in judge_contents("the image", wanted, output)]


def test_a_module_is_looked_for_and_never_imported(tmp_path):
    (tmp_path / "mori").mkdir()
    (tmp_path / "mori" / "__init__.py").write_text("raise SystemExit('started the GPU')")
    assert checks(tmp_path, {"mori.io": "--a mori", "no_deep_ep": "--b deepep"}) == [
        ("failed", "the image has no module no_deep_ep, which --b deepep needs")
    ]


def test_a_link_that_dangles_is_named_with_where_it_leads(tmp_path):
    (tmp_path / "config.json").symlink_to("../../blobs/1")
    ((status, detail),) = checks(tmp_path, folder=str(tmp_path))
    assert status == "failed"
    assert "config.json, a link to ../../blobs/1 (No such file" in detail


def test_each_rdma_device_is_opened(tmp_path):
    compiler = [require("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libibverbs.so.1"]
    subprocess.run(compiler, input=VERBS, text=True, check=True)
    assert checks(tmp_path, devices=["rdma0"])[0][0] == "ok"
    assert "cannot open rdma1 (Operation not" in checks(tmp_path, devices=["rdma0", "rdma1"])[0][1]
    assert "not find ionic_0 (it finds rdma0, rdma1)" in checks(tmp_path, devices=["ionic_0"])[0][1]


@pytest.mark.parametrize(
    ("status", "output", "verdict"),
    [
        (125, "docker: could not select device driver\nRun 'docker run --help'", "failed"),
        (255, "FATAL:   container creation failed: mount hook", "failed"),
        (1, "ERROR  : Requesting capability set 0x1ff while permitted is 0x1fe", "failed"),
        (1, "slurmstepd: error: pyxis: couldn't start container\nsrun: error: task 0", "failed"),
        (1, "Error: a library's own complaint\nRuntimeError: No HIP GPUs", "not run"),
    ],
)
def test_a_container_that_does_not_start_fails_in_the_runtimes_words(status, output, verdict):
    check = judge_engine("decode-0", status, output, "sglang")
    assert check.status == verdict
    assert (output.splitlines()[0] in check.detail) == (verdict == "failed")
