"""Real SGLang on the CPU, with real KV transfer, over real SSH."""

import json
import re

import pytest
import requests

from tests.support.system import ROOT, listening_on

pytestmark = [pytest.mark.real, pytest.mark.timeout(1500)]

TOPOLOGY = ROOT / "topologies" / "smollm2-cpu-disagg.yaml"


def metric(url, name):
    text = requests.get(f"{url}/metrics", timeout=30).text
    return sum(map(float, re.findall(rf"^sglang:{name}{{.*}} (\S+)$", text, re.MULTILINE)))


@pytest.fixture
def real(sshd, orch):
    installed = json.loads((ROOT / ".venv-sglang" / "cluster.yaml").read_text())
    orch.write_cluster(**installed | sshd.cluster)
    return orch


def test_up_sweep_and_down(real, sshd):
    url = real("up", TOPOLOGY, "--json", timeout=900).json["url"]
    prefill = f"http://{sshd.hosts[0]}:8000"
    body = {"model": "any", "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
    answer = requests.post(f"{url}/v1/completions", json=body, timeout=120).json()
    assert "Paris" in answer["choices"][0]["text"]

    names = ("kv_transfer_total_mb_sum", "kv_transfer_total_mb_count")
    before = [metric(prefill, name) for name in names]
    points = real("sweep", "--json", timeout=600).json["points"]
    megabytes, transfers = (metric(prefill, n) - b for n, b in zip(names, before, strict=True))

    assert [(p["max_concurrency"], p["completed"], p["simulated"]) for p in points] == [
        (1, 10, False),
        (2, 20, False),
    ]
    assert transfers >= 30
    # 30 layers, keys and values, 3 heads of 64 float32s.
    assert megabytes >= sum(p["total_input_tokens"] for p in points) * 30 * 2 * 3 * 64 * 4 / 2**20

    real("down")
    assert real.processes() == []
    assert listening_on(sshd.hosts) == sshd.listeners
