"""What is known of a topology's model: its `model_config`, or else the checkpoint's own files."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.node.agent.checkpoints import CONFIG, QUANTIZATION, find_checkpoint
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.files import FileCache
from orchestrator.spec.yaml.node import YamlNode

MODEL_CONFIG = "model_config"


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]
    source: str  # the path of its config.json, or the topology's key
    sizes: Mapping[str, int] = field(default_factory=dict)  # bytes by part, if the shards were read


def model_folder(model: str, model_dir: str | None) -> str | None:
    """Returns the model's folder outside any container, or None for a model from the hub."""
    if model.startswith("/"):
        return model
    return model_dir and posixpath.join(model_dir, _short_name(model))


def local_checkpoint(
    model: str, model_dir: str | None, *, with_sizes: bool = False
) -> Checkpoint | None:
    """Looks in the model's folder and then in Hugging Face's cache, both on this machine."""
    for folder in dict.fromkeys([model_folder(model, model_dir), None]):
        if found := find_checkpoint(folder, model, with_sizes=with_sizes):
            return Checkpoint(**found)
    return None


def inline_model_config(node: YamlNode, beside: Path, files: FileCache) -> YamlNode:
    """Replaces a path under `model_config` with the keys of that file."""
    given = node.value.get(MODEL_CONFIG) if isinstance(node.value, dict) else None
    if not (given and isinstance(given.value, str)):
        return node
    named = beside / os.path.expanduser(given.value)
    if not (path := next(filter(files.has, (named, named / CONFIG)), None)):
        raise InputError.of(
            "unreadable-file",
            f"{named} is neither a file nor a folder with a {CONFIG}",
            "Give a path on this machine. A relative one starts at the file that has it.",
            node.origin(MODEL_CONFIG),
        )
    config, format_file = files.read(path, str(path)), path.with_name(QUANTIZATION)
    if not (config.has("architectures") or config.has("model_type")):
        message, remedy = f"{path} names no architecture", f"Give the model's own {CONFIG}."
        raise InputError.of("bad-value", message, remedy, node.origin(MODEL_CONFIG))
    if not config.has("quantization_config") and path.name == CONFIG and files.has(format_file):
        stated = files.read(format_file, str(format_file))
        config = _with(config, "quantization_config", stated.child("quantization") or stated)
    return _with(node, MODEL_CONFIG, config)


def without_stale_configs(nodes: Sequence[YamlNode], files: int) -> list[YamlNode]:
    """A layer that names another architecture drops the configs before it.

    One that names another model drops those of the `files`, which come first. Overrides count as
    one layer in this, so their order does not matter.
    """
    start, model = 0, None
    for index, node in enumerate(nodes):
        named = _short_name(str(found.value)) if (found := node.child("model")) else model
        if node.has(MODEL_CONFIG, "architectures") or node.has(MODEL_CONFIG, "model_type"):
            start = index
        elif model not in (None, named):
            start = max(start, min(index, files))
        model = named
    return [*(node.without(MODEL_CONFIG) for node in nodes[:start]), *nodes[start:]]


def _short_name(model: str) -> str:
    return posixpath.basename(model.rstrip("/"))


def _with(node: YamlNode, key: str, child: YamlNode) -> YamlNode:
    return replace(node.overlay(YamlNode({key: child}, node.file)), line=node.line)
