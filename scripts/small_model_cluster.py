"""Downloads SmolLM2-135M into an engine's environment, and writes a cluster file that uses both."""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The files are named one by one, because a mirror of the hub may be unable to list them.
FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]

env = Path(sys.argv[1])
weights = [] if "--no-weights" in sys.argv else ["model.safetensors"]
for file in FILES + weights:
    hf_hub_download(MODEL, file, local_dir=env / "models" / Path(MODEL).name)
cluster = {
    "hosts": "127.0.1.[1-2]",
    "transport": "local",
    "interface": "lo",
    "python": str(env / "bin" / "python"),
    "model_dir": str(env / "models"),
}
(env / "cluster.yaml").write_text(json.dumps(cluster, indent=2))
