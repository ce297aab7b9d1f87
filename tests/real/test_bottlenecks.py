"""Real SGLang and vLLM on the CPU, with a bottleneck brought about, and with its advice applied."""

import json
import re

import psutil
import pytest

from scripts.benchmarks.planted_bottlenecks import cache_of, write_topology
from tests.support.cli import sets
from tests.support.system import ROOT, eventually

pytestmark = [pytest.mark.real, pytest.mark.timeout(1500)]

PROFILER = "decode.flags.profiler-config={profiler: torch, torch_profiler_dir: FOLDER}"


@pytest.mark.parametrize(
    ("engine", "topology", "changes"),
    [
        (
            "sglang",
            "smollm2-cpu-disagg",
            ["decode.limits.max_total_tokens=1400", "decode.flags.num-reserved-decode-tokens=400"],
        ),
        (
            "vllm",
            "smollm2-cpu-vllm",
            ["limits.context_length=512", "decode.flags.num-gpu-blocks-override=6", PROFILER],
        ),
    ],
)
def test_each_gets_its_verdict_and_a_profile_is_read(orch, sshd, engine, topology, changes):
    orch.write_cluster(
        **json.loads((ROOT / f".venv-{engine}/cluster.yaml").read_text()) | sshd.cluster
    )
    changes = [change.replace("FOLDER", str(orch.folder / "traces")) for change in changes]
    orch("up", topology, *sets(*changes), timeout=900)

    def verdict(*load):
        quick = ("--warmups", "1", "--no-canary", "--json")
        found = orch("sweep", *load, *quick, timeout=900).json["points"][0]["bottleneck"]
        return found["stage"], found["cause"]

    assert verdict("--conc=2", "--isl=250", "--osl=2", "--num-prompts=12") == ("prefill", "compute")
    assert verdict("--conc=12", "--isl=32", "--osl=48", "--num-prompts=24") == ("decode", "kv-full")

    traces = orch("profile", "--conc=2", "--isl=16", "--osl=16", "--steps=3", "--json").json[
        "traces"
    ]
    kinds = orch("kernels", *traces, "--json").json["kinds"]
    assert kinds["GEMM"] > kinds["attention"] > 0
    orch("down")
    assert orch.processes() == []


@pytest.mark.parametrize(("engine", "child"), [("sglang", "scheduler"), ("vllm", "EngineCore")])
def test_the_advice_lets_more_requests_run_and_a_killed_child_is_named(orch, engine, child):
    orch.write_cluster(**json.loads((ROOT / f".venv-{engine}/cluster.yaml").read_text()))
    topology = write_topology(orch.folder / "small", engine, "aggregated")
    changes = [f"{key}={value}" for key, value in cache_of(engine, "server", 1152).items()]
    changes.append("server.limits.max_running_requests=3")

    def point_of(*load):
        orch("up", topology, *sets(*changes), "--no-preflight", timeout=900)
        quick = ("--conc=9", "--num-prompts=18", "--warmups=1", "--no-canary", "--json")
        return orch("sweep", *load, *quick, timeout=900).json["points"][0]

    for cause, load in (
        ("request-limit", ("--isl=16", "--osl=32")),
        ("kv-full", ("--isl=300", "--osl=64")),
    ):
        before = point_of(*load)
        assert before["bottleneck"]["cause"] == cause
        changes.append(re.search(r"--set ([^\s,]+)", before["bottleneck"]["advice"])[1])
        after = point_of(*load)
        assert before["peak_streaming"] <= 5 < after["peak_streaming"]
        assert after["bottleneck"]["cause"] != cause

    pid = orch.status()["server-0"]["pid"]
    children = psutil.Process(pid).children(recursive=True)
    next(process for process in children if child in " ".join(process.cmdline())).kill()
    eventually(lambda: orch.status()["server-0"]["state"] == "exited")
    log = orch.write("server.log", orch("logs", "server-0").out)
    assert "out-of-memory killer" in orch("diagnose", log).out
    orch("down")
    assert orch.processes() == []
