"""These are vLLM's names for the settings that orch reasons about. ATOM uses most of them too."""

import itertools
import json
from typing import Any

from orchestrator.adapters.engines.base import LimitTarget
from orchestrator.spec.plan import Group, Key, Process, Value

BLOCK_SIZE = Key("flag", "block-size")
CONTEXT = Key("flag", "max-model-len")
MEMORY = Key("flag", "gpu-memory-utilization")
SEQUENCES = Key("flag", "max-num-seqs")
SPECULATION = Key("flag", "speculative-config")
STEP_TOKENS = Key("flag", "max-num-batched-tokens")
TRANSFER = Key("flag", "kv-transfer-config")

EXTRAS = "kv_connector_extra_config"
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
LIMITS = {
    "max_running_requests": LimitTarget(SEQUENCES),
    "context_length": LimitTarget(CONTEXT),
    "chunked_prefill_size": LimitTarget(STEP_TOKENS),
}


def as_map(value: object) -> dict[str, Any]:
    """Returns the value as a map, which is empty if the value is not a JSON map."""
    try:
        found = json.loads(value[0]) if isinstance(value, tuple) else value
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def json_flag(group: Group, key: Key) -> dict[str, Any]:
    return as_map(group.active[key].value) if key in group.active else {}


def rendered_transfer(rank: Process) -> dict[str, Any]:
    """Returns the transfer config on the rank's command line, with what orch has added."""
    words = itertools.pairwise(rank.argv)
    return as_map(next(((value,) for flag, value in words if flag == str(TRANSFER)), None))


def as_flag(content: dict[str, Any]) -> Value:
    return (json.dumps(content, ensure_ascii=False),)
