"""The inference engines. Start at `base.py`, which says what orch needs from an engine.

Every engine's folder has the same files, unless it has nothing to put in one:

    engine.py         its `Engine`: the flags, variables, ports and metrics of a worker
    settings.py       the names of its flags, and the values that it will really use
    rules.py          the mistakes in its flags that `orch plan` catches
    sizer.py          its `Sizer`: how it divides a model among GPUs and sizes the KV cache
    signatures.yaml   the log lines that explain its failures
    catalogs/         the flags and variables of each version, generated from its parser

The `settings.py`, `rules.py` and `sizer.py` beside this file hold what all engines share. To add an
engine, write such a folder and list it below. docs/adding-an-engine.md has the steps.
"""

from orchestrator.adapters.engines.base import Engine
from orchestrator.adapters.registry import Registry

__all__ = ["ENGINES", "Engine", "engine_for"]

ENGINES: Registry[Engine] = Registry(
    __name__,
    {
        "sglang": "sglang.engine:SGLang",
        "vllm": "vllm.engine:Vllm",
        "atom": "atom.engine:Atom",
        "trtllm": "trtllm.engine:TrtLlm",
        "mocker": "mocker.engine:Mocker",
    },
)


def engine_for(name: str, version: str | None) -> Engine:
    """Return the adapter for a version of the named engine. None means its default version."""
    return ENGINES[name](version)
