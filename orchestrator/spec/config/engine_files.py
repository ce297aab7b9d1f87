"""The files of flags that a topology passes to its engine with --config."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.spec.config.node import YamlNode
from orchestrator.spec.config.reader import read_file
from orchestrator.spec.config.schema import validate
from orchestrator.spec.config.settings import LaunchSettings, Written
from orchestrator.spec.config.topology import Topology
from orchestrator.spec.diagnostics import InputError

CONFIG_FLAG = "config"


@dataclass(frozen=True)
class EngineFile:
    """The engine reads it on its node. orch reads it here, only to judge its values."""

    node: YamlNode | None = None  # None if this machine has no such file
    flags: dict[str, Written] = field(default_factory=dict)
    fault: str = ""  # why it could not be read


def read_engine_files(specs: Iterable[Topology]) -> dict[str, EngineFile]:
    """Gives them by their paths, as those were written."""
    blocks = (b for s in specs for b in (s, s.prefill, s.decode, s.server, *s.cases) if b)
    flags = (pair for block in blocks for pair in block.flags.items())
    paths = {
        v for name, v in flags if name.removeprefix("--") == CONFIG_FLAG and isinstance(v, str)
    }
    return {path: _read(path) for path in paths}


def _read(path: str) -> EngineFile:
    if not os.path.isfile(path):
        return EngineFile()
    try:
        node = read_file(Path(path), path)
        return EngineFile(node, validate(LaunchSettings, YamlNode({"flags": node}, path)).flags)
    except InputError as error:
        return EngineFile(fault=str(error).splitlines()[0])
