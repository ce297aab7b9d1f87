"""What a checkpoint says of itself: its config, and the true size of its weights."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter
from pathlib import Path

from orchestrator.node.agent.commands import Json
from orchestrator.node.agent.weights import header_of, hub_home

CONFIG = "config.json"
QUANTIZATION = "hf_quant_config.json"  # NVIDIA's checkpoints may state their format only here.

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_LAYER = re.compile(r"(?:language_model\.|model\.)*layers\.(\d+)\.")
_VOCABULARY = re.compile(r"(^|\.)(embed_tokens|lm_head|shared_head)\.|^(embed|head)\.")


def find_checkpoint(folder: str | None, name: str, *, with_sizes: bool) -> Json | None:
    """Reads the folder or, if there is none, the copy of that model in Hugging Face's cache."""
    with contextlib.suppress(*_UNREADABLE):
        path = Path(folder) if folder else _snapshot(name)
        config = dict(json.loads((path / CONFIG).read_bytes()))
        if not config.get("quantization_config") and (path / QUANTIZATION).exists():
            beside = json.loads((path / QUANTIZATION).read_bytes())
            config["quantization_config"] = beside.get("quantization", beside)
        sizes = _sizes(path, config) if with_sizes else {}
        return {"config": config, "source": str(path / CONFIG), "sizes": sizes}
    return None


def _snapshot(name: str) -> Path:
    cache = os.environ.get("HF_HUB_CACHE") or os.path.join(hub_home() or os.devnull, "hub")
    repository = Path(cache, "--".join(["models", *name.split("/")]))
    return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()


def _sizes(folder: Path, config: Json) -> dict[str, int]:
    """Sums the tensors' bytes by the part of the model. It is empty if a shard cannot be read."""
    sizes: Counter[str] = Counter()
    try:
        layers = config.get("text_config", config)["num_hidden_layers"]
        index = folder / "model.safetensors.index.json"
        listed = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
        for shard in set(listed.values()) or ["model.safetensors"]:
            tensors = json.loads(header_of(folder / shard))
            tensors.pop("__metadata__", None)
            for name, tensor in tensors.items():
                start, end = tensor["data_offsets"]
                sizes[_part(name, layers)] += end - start
    except _UNREADABLE:
        return {}
    return dict(sizes)


def _part(name: str, layers: int) -> str:
    layer = _LAYER.match(name)
    if _VOCABULARY.search(name):
        return "vocabulary"
    if "mtp" in name.split(".") or (layer and int(layer[1]) >= layers):
        return "draft"
    return "experts" if ".experts." in name else "rest"
