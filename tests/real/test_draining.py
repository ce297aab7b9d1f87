"""A real SGLang worker that leaves a serving deployment finishes its streams first."""

import json
import subprocess
import sys

import pytest

from tests.real.test_sglang import TOPOLOGY, real  # noqa: F401
from tests.support.cli import sets
from tests.support.system import ROOT

pytestmark = [pytest.mark.real, pytest.mark.timeout(2500)]

TOKENS = 250
# It prints a line once each of its streams has begun, and then the tokens that each has had.
CLIENT = """
import json, sys, requests
from concurrent.futures import ThreadPoolExecutor
url, model, tokens = sys.argv[1:]
body = {"model": model, "prompt": "Once", "max_tokens": int(tokens), "ignore_eos": True}
body |= {"stream": True, "stream_options": {"include_usage": True}}
def begin():
    lines = requests.post(f"{url}/v1/completions", json=body, stream=True).iter_lines(1)
    next(lines)
    return lines
def finish(lines):
    chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    return max((chunk.get("usage") or {}).get("completion_tokens", 0) for chunk in chunks)
streams = [begin() for _ in range(2)]
print("begun", flush=True)
print(list(ThreadPoolExecutor().map(finish, streams)))
"""
DYNAMO_PATH = f"env.PYTHONPATH={ROOT}/.venv-sglang/dynamo"
FRONT_ENDS = {
    "router": ["router.flags.decode-policy=round_robin"],
    "dynamo": [
        "frontend={type: dynamo, version: 1.2.1}",
        "router.flags.router-mode=round-robin",
        DYNAMO_PATH,
        f"router.{DYNAMO_PATH}",
    ],
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_decode_worker_with_no_metrics_cuts_no_stream(real, front_end):  # noqa: F811
    up = ("up", TOPOLOGY, "--json", *sets("observe=false", "packing=true", *FRONT_ENDS[front_end]))
    status = real(*up, *sets("decode.workers=2"), timeout=1500).json
    assert status["ready"]
    command = [sys.executable, "-c", CLIENT, status["url"], status["model"], str(TOKENS)]
    client = real.adopt(
        subprocess.Popen([*real.prefix, *command], stdout=subprocess.PIPE, text=True)
    )
    assert client.stdout.readline() == "begun\n"
    print(real(*up, timeout=900).err)
    assert json.loads(client.stdout.readline()) == [TOKENS, TOKENS]
    real("down")
    assert real.processes() == []
