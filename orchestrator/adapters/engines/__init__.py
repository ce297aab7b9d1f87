"""This package holds the engines. To add one, implement `Engine` and list it here."""

from orchestrator.adapters.engines.atom import Atom
from orchestrator.adapters.engines.base import Engine
from orchestrator.adapters.engines.mocker import Mocker
from orchestrator.adapters.engines.sglang import SGLang
from orchestrator.adapters.engines.trtllm import TrtLlm
from orchestrator.adapters.engines.vllm import Vllm

__all__ = ["ENGINES", "Engine", "engine_for"]

ENGINES: dict[str, type[Engine]] = {
    "sglang": SGLang,
    "vllm": Vllm,
    "atom": Atom,
    "trtllm": TrtLlm,
    "mocker": Mocker,
}


def engine_for(name: str, version: str | None) -> Engine:
    return ENGINES[name](version)
