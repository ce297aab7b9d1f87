"""An installed orch works away from its checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.cli import SHORT
from tests.support.system import ROOT, require

UV = (sys.executable, "-m", "uv", "--quiet")


def not_source(folder, names):
    made = ("__pycache__", "results") if folder == str(ROOT) else ("__pycache__",)
    return [name for name in names if name.startswith(".") or name in made]


def wheel(source):
    subprocess.run([*UV, "build", "--out-dir", source.parent / "dist", source], check=True)
    return next(source.parent.glob("dist/*.whl"))


def git_url(source):
    git = [require("git"), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]):
        subprocess.run([*git, *command], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.downloads
@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.real)])
def test_it_runs_the_headline_from_an_empty_folder(orch, tmp_path_factory, package):
    scratch = tmp_path_factory.mktemp("install")
    source, env = scratch / "source", scratch / "env"
    shutil.copytree(ROOT, source, ignore=not_source)
    subprocess.run([*UV, "venv", "--python", sys.executable, env], check=True)
    subprocess.run([*UV, "pip", "install", "--python", env, package(source)], check=True)
    shutil.rmtree(source)

    orch.program = str(env / "bin" / "orch")
    few = ("--num-prompts", "512", "--warmups", "0")
    points = orch("run", "dsr1-fp4-disagg", "--sim", *SHORT, *few, "--json").json["points"]
    assert [(p["max_concurrency"], p["failed"]) for p in points] == [(128, 0), (256, 0), (512, 0)]
    orch("plan", "dsr1-fp4-disagg", "--emit", "scripts")
    assert (orch.folder / "scripts" / "router.sh").exists()
