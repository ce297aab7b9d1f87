"""The time and the memory that checking and sampling 1 GB of ShareGPT takes."""

import json
import resource
import tempfile
import time

from orchestrator.bench.traffic.dataset import load_dataset
from orchestrator.spec.schema.sweep import Sweep

BYTES = 10**9

turns = [{"from": "human", "value": "word " * 200}, {"from": "gpt", "value": "wörd " * 400}] * 2
row = json.dumps({"conversations": turns}, indent=1) + ",\n"
with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
    file.writelines(["[", *[row] * (BYTES // len(row)), row.rstrip(",\n"), "]"])
    file.flush()
    began = time.monotonic()
    load_dataset(Sweep(dataset=file.name, concurrency=[512]))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 10**6
print(f"{time.monotonic() - began:.0f} s, and {peak:.0f} MB at the most")
