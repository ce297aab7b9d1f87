"""Changes to a topology that come from the command line or the API."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.filesystem import open_text
from orchestrator.spec.loading.checkpoint import (
    MODEL_CONFIG,
)
from orchestrator.spec.schema.sweep import AGENTX, Sweep
from orchestrator.spec.schema.topology import Topology
from orchestrator.spec.schema.validation import SchemaT, validate
from orchestrator.spec.secrets.marks import mask_credentials
from orchestrator.spec.yaml.node import Bare, YamlNode, nest_under
from orchestrator.spec.yaml.reader import MAX_DEPTH, read_text


class Override(NamedTuple):
    """A change to one key of a topology."""

    node: YamlNode
    option: str  # the word of a command line that makes this change

    @classmethod
    def parse(cls, assignment: str) -> Self:
        """`assignment` is what follows --set."""
        return cls(parse_override(assignment), f"--set={assignment}")

    @classmethod
    def of(cls, key: str, value: object) -> Self:
        """`value` is Python's. A string stays text, and is not read as YAML."""
        return cls.parse(f"{key}={json.dumps(value, ensure_ascii=False, default=_as_json)}")

    @classmethod
    def axis(cls, assignment: str) -> Self:
        """`assignment` is what follows --vary. It adds an axis to the matrix."""
        key, _, values = (part.strip() for part in assignment.partition("="))
        if not (key and values):
            remedy = "Write KEY=LIST, such as decode.parallel=TP8,DEP8."
            message = f'"{assignment}" has no values'
            raise InputError.of("bad-override", message, remedy, Origin("--vary"))
        listed = values if re.fullmatch(r"\[[^\[\]]*\]", values) else f"[{values}]"
        axis = read_text(f"{{{json.dumps(key)}: {listed}}}", "--vary", numbered=False)
        return cls(nest_under(["matrix"], axis), f"--vary={assignment}")

    @classmethod
    def shorthand(cls, name: str, key: str, value: object) -> Self:
        """For an option such as --isl, which stands for one key."""
        option = f"--{name}={value}"
        if isinstance(value, bool):
            option = f"--{name}" if value else f"--no-{name}"
        return cls(option_override(f"--{name}", key, value), option)


def _as_json(value: Any) -> object:
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)  # NumPy's, or a path


def parse_override(text: str) -> YamlNode:
    """The layer that `--set dotted.key=YAML` stands for."""
    key, equals, value = text.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        message = f'"{mask_credentials("", text)}" sets nothing'
        remedy = "Write dotted.key=value, such as decode.workers=2."
        raise InputError.of("bad-override", message, remedy, Origin("--set"))
    if path[0] == "extends":
        remedy = "Write a file that extends the other one."
        raise InputError.of("bad-override", "cannot change extends", remedy, Origin("--set"))
    parsed = read_text(value, f"--set {key}", numbered=False)
    if path == [MODEL_CONFIG] and isinstance(parsed.value, str):  # A run may be resumed elsewhere.
        parsed = replace(parsed, value=os.path.abspath(os.path.expanduser(parsed.value)))
    return nest_under(path, _relabelled(parsed, "--set"))


def option_override(option: str, key: str, value: object) -> YamlNode:
    """The layer for an option such as --conc, which is shorthand for one key."""
    return nest_under(key.split("."), YamlNode(Bare(value), option))


def override_section(key: str, section: SchemaT, overrides: Sequence[YamlNode]) -> SchemaT:
    """Changes the sweep or the eval of a running deployment, and refuses any other change."""
    text = json.dumps({key: section.model_dump(exclude_defaults=True)}, ensure_ascii=False)
    node = read_text(text, "the deployment", numbered=False)
    for override in overrides:
        if not override.has(key):
            message = f"only keys under {key} can change while the servers run"
            raise InputError.of("bad-override", message, "Give it to `orch up`.", override.origin())
        node = node.overlay(override)
    changed: SchemaT = getattr(validate(Topology, node), key)
    return changed


def _relabelled(node: YamlNode, label: str) -> YamlNode:
    if isinstance(node.value, dict):
        return YamlNode(
            {key: _relabelled(child, label) for key, child in node.value.items()}, label
        )
    if isinstance(node.value, list):
        return YamlNode([_relabelled(child, label) for child in node.value], label)
    return YamlNode(node.value, label)


_DATASET_KEY = re.compile(r'"(conversations?|messages|prompt|hash_ids)"\s*:')
_AIPERF_KEY = re.compile(r'"(session_id|requests|turns)"\s*:')


def fix_misnamed_dataset(sweep: Sweep) -> dict[str, str | None]:
    """Gives the keys to change if `trace` names a dataset, which aiperf would fail on."""
    if sweep.trace and sweep.trace != AGENTX and not sweep.dataset:
        with (
            contextlib.suppress(OSError, EOFError),
            open_text(Path(sweep.trace).expanduser(), "replace") as file,
        ):
            head = file.read(1 << 16)
            if _DATASET_KEY.search(head) and not _AIPERF_KEY.search(head):
                return {"trace": None, "dataset": sweep.trace}
    return {}
