"""These are vLLM's names for the settings that orch reasons about. ATOM uses most of them too."""

from orchestrator.adapters.engines.base import LimitTarget
from orchestrator.spec.plan import Key

BLOCK_SIZE = Key("flag", "block-size")
CONTEXT = Key("flag", "max-model-len")
MEMORY = Key("flag", "gpu-memory-utilization")
SEQUENCES = Key("flag", "max-num-seqs")
SPECULATION = Key("flag", "speculative-config")
STEP_TOKENS = Key("flag", "max-num-batched-tokens")

LIMITS = {
    "max_running_requests": LimitTarget(SEQUENCES),
    "context_length": LimitTarget(CONTEXT),
    "chunked_prefill_size": LimitTarget(STEP_TOKENS),
}
