"""Every shipped launch line, through SGLang's own parsers with abbreviations off."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.adapters.engines import engine_for
from tests.real.sources import phases_missing_from
from tests.support.plans import HEADLINE, plan_of, shipped_plans
from tests.support.system import ROOT

pytestmark = [pytest.mark.real, pytest.mark.parametrize("version", ["0.5.12", "1.0.1"])]

ENV = ROOT / ".venv-sglang"
CLUSTER = {"interface": "eth0", "rdma_devices": ["rdma0", "rdma1"], "model_dir": "/data"}


def run(version, *argv, **options):
    env = os.environ | {"PYTHONPATH": str(ENV / version)}
    python = ENV / "bin" / "python"
    return subprocess.run([python, *argv], env=env, capture_output=True, check=True, **options)


def test_launch_lines_parse(version):
    plans = shipped_plans(**CLUSTER)
    plans = [plan for plan in plans if (plan.engine, plan.engine_version) == ("sglang", version)]
    assert plans
    for layout in ("TP4", "TEP8", "DTP8", "DEP4", "DEP16"):
        for changes in (["decode.mtp=2", "packing=true"], ["mode=accuracy"]):
            layouts = (f"prefill.parallel={layout}", f"decode.parallel={layout}")
            plans.append(plan_of(f"engine_version={version}", *layouts, *changes, **CLUSTER))
    processes = [process for plan in plans for process in plan.processes]
    other = plan_of(
        f"engine_version={'0.5.12' if version == '1.0.1' else '1.0.1'}", topology=HEADLINE
    )

    argvs = [process.argv for process in (*processes, other.processes[0])]
    done = run(
        version, Path(__file__).with_name("parse_launches.py"), input=json.dumps(argvs).encode()
    )
    # The last is spelt for the other version, and shows that the parser can refuse.
    expected = [*(process.ports["http"] for process in processes), None]
    assert json.loads(done.stdout.splitlines()[-1]) == {"version": version, "ports": expected}, (
        done.stderr
    )


def test_the_doctors_check_parses_a_config_file_too(version, tmp_path):
    (config := tmp_path / "engine.yaml").write_text("log-level: info")
    rank = plan_of(f"engine_version={version}", f"flags.config={config}").processes[0]
    argv = engine_for("sglang", version).parser_command(rank)[1][1:]
    run(version, *argv)
    config.write_text("log-levle: info")
    with pytest.raises(subprocess.CalledProcessError) as refused:
        run(version, *argv)
    assert b"unrecognized arguments: --log-levle" in refused.value.stderr


def test_the_source_has_each_phase_of_loading(version):
    package = next(ENV.glob(f"{version}/sglang"), None) or next(ENV.glob("lib/*/site-*/sglang"))
    assert phases_missing_from(package / "srt", engine_for("sglang", version)) == set()


def test_the_shipped_catalogs_are_what_the_script_generates(version, tmp_path):
    run(version, ROOT / "scripts" / "catalogs" / "listing.py", "sglang", tmp_path, tmp_path)
    for name in (f"sglang-{version}.json", "sglang-router-0.3.2.json"):
        (shipped,) = ROOT.glob(f"orchestrator/**/catalogs/{name}")
        assert (tmp_path / name).read_text() == shipped.read_text()
