"""An adapter is one module or folder and its registration, and is loaded only if it is named."""

import subprocess
import sys
from typing import get_args

import pytest

from orchestrator.adapters.containers import RUNTIMES
from orchestrator.adapters.engines import ENGINES
from orchestrator.adapters.frontends import FRONTENDS
from orchestrator.spec.schema.cluster import RuntimeName

PLAN_AND_LIST_MODULES = """
import runpy, sys
sys.argv = ["orch", "plan", sys.argv[1]]
try:
    runpy.run_module("orchestrator", run_name="__main__")
finally:
    print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("topology", "engine"),
    [("dsr1-fp4-disagg", "sglang"), ("kimi-k2.5-vllm-disagg", "vllm"), ("dsv4-pro-atom", "atom")],
)
def test_planning_imports_only_the_engine_that_the_topology_names(topology, engine, tmp_path):
    command = [sys.executable, "-c", PLAN_AND_LIST_MODULES, topology]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    modules = set(done.stderr.split())
    assert [name for name in ENGINES if ENGINES[name].__module__ in modules] == [engine]
    assert FRONTENDS["dynamo"].__module__ not in modules
    assert "prometheus_client" not in modules


@pytest.mark.parametrize("name", ENGINES)
def test_every_engine_keeps_the_same_things_in_the_same_files(name):
    engine = ENGINES[name]
    package = f"orchestrator.adapters.engines.{name}"
    assert engine.__module__ == f"{package}.engine"
    assert (engine.folder / "signatures.yaml").is_file()
    assert (engine.folder / "rules.py").is_file() == bool(engine.own_rules)
    assert not engine.sizer or engine.sizer.__module__ == f"{package}.sizer"


@pytest.mark.parametrize("name", ENGINES)
def test_every_engine_has_a_default_front_end_that_takes_it(name):
    assert name in FRONTENDS[ENGINES[name].default_frontend].engines


def test_every_front_end_is_registered_under_its_own_name():
    assert [frontend.name for frontend in FRONTENDS.values()] == list(FRONTENDS)


def test_a_cluster_file_may_name_exactly_the_registered_runtimes():
    assert set(get_args(RuntimeName)) == set(RUNTIMES)
