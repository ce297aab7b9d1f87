"""SGLang's names for the settings that orch reasons about."""

from orchestrator.plan import Key

MAX_RUNNING_REQUESTS = Key("flag", "max-running-requests")
CHUNKED_PREFILL_SIZE = Key("flag", "chunked-prefill-size")
CONTEXT_LENGTH = Key("flag", "context-length")
EXPERT_DISPATCH = Key("flag", "ep-dispatch-algorithm")
DP_ATTENTION = Key("flag", "enable-dp-attention")
ATTENTION_DP_SIZE = Key("flag", "attn-dp-size")

COMBINE_DTYPE = Key("env", "SGLANG_MORI_COMBINE_DTYPE")
DISPATCH_DTYPE = Key("env", "SGLANG_MORI_DISPATCH_DTYPE")
DISPATCH_TOKENS = Key("env", "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK")
MOE_INPUT_CAP = Key("env", "SGLANG_MORI_MOE_MAX_INPUT_TOKENS")
KERNEL_SWITCH = Key("env", "SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD")
SYNTHETIC_ACCEPTANCE = Key("env", "SGLANG_SIMULATE_ACC_LEN")
