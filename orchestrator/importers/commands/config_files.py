"""An engine's --config file, as the flags that it stands for."""

import json
from typing import Any

from orchestrator.adapters.engines import engine_for
from orchestrator.importers.commands.programs import Call, Program
from orchestrator.importers.source import line
from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.schema.settings import LaunchSettings
from orchestrator.spec.schema.validation import validate
from orchestrator.spec.yaml.node import YamlNode


def flag_words(node: YamlNode) -> tuple[list[str], list[Origin]]:
    flags = validate(LaunchSettings, YamlNode({"flags": node}, node.file)).flags
    pairs = [
        (word, line(node, name))
        for name, value in flags.items()
        if value is not None
        for word in _words(f"--{name.removeprefix('--')}", value)
    ]
    return [word for word, _ in pairs], [origin for _, origin in pairs]


def _words(flag: str, value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [flag, *value]
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
    return [flag if value is True else f"{flag}={text}"]


def call_of(node: YamlNode) -> Call:
    """A file does not name its engine, so it is the one that knows more of its keys."""

    def known(name: str) -> int:
        engine = engine_for(name, None)
        return sum(engine.flag_name(key) in engine.catalog.flags for key in node.plain())

    program = Program("server", max(("vllm", "sglang"), key=known))
    return Call(program, Origin(node.file), *flag_words(node))
