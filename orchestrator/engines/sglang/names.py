"""SGLang's names for the settings that orch reasons about."""

from orchestrator.plan import Key

A2A_BACKEND = Key("flag", "moe-a2a-backend")
ATTENTION_DP_SIZE = Key("flag", "attn-dp-size")
CHUNKED_PREFILL_SIZE = Key("flag", "chunked-prefill-size")
CONTEXT_LENGTH = Key("flag", "context-length")
DP_ATTENTION = Key("flag", "enable-dp-attention")
DP_SIZE = Key("flag", "dp-size")
DRAFT_TOKENS = Key("flag", "speculative-num-draft-tokens")
EP_SIZE = Key("flag", "ep-size")
EXPERT_DISPATCH = Key("flag", "ep-dispatch-algorithm")
MAX_RUNNING_REQUESTS = Key("flag", "max-running-requests")
MAX_TOTAL_TOKENS = Key("flag", "max-total-tokens")
PAGE_SIZE = Key("flag", "page-size")
SERVED_NAME = Key("flag", "served-model-name")
SPECULATIVE_ALGORITHM = Key("flag", "speculative-algorithm")
SPECULATIVE_STEPS = Key("flag", "speculative-num-steps")
SPECULATIVE_TOP_K = Key("flag", "speculative-eagle-topk")
TRANSFER_BACKEND = Key("flag", "disaggregation-transfer-backend")
TWO_BATCH_OVERLAP = Key("flag", "enable-two-batch-overlap")

COMBINE_DTYPE = Key("env", "SGLANG_MORI_COMBINE_DTYPE")
DISPATCH_DTYPE = Key("env", "SGLANG_MORI_DISPATCH_DTYPE")
DISPATCH_TOKENS = Key("env", "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK")
KERNEL_SWITCH = Key("env", "SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD")
MOE_INPUT_CAP = Key("env", "SGLANG_MORI_MOE_MAX_INPUT_TOKENS")
SYNTHETIC_ACCEPTANCE = Key("env", "SGLANG_SIMULATE_ACC_LEN")
