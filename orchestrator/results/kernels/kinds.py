"""Tells a kernel's kind from its name."""

import re

IDLE, COPIES, OTHER = "idle", "memory copies", "other"

# The first that matches decides, since an expert's kernel is a GEMM too.
_KINDS = {
    "communication": (
        r"[nr]ccl|nvshmem|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce"
        r"|quickreduce|deep_?ep|ep_?dispatch|ep_?combine|(\b|\d)mori|c10d::|gloo:"
    ),
    "MoE": (
        r"(?<!_)moe|_moe(?!_forward_\d)|expert|matmul_ogs|finalize_matmul|routing|bitmatrix"
        r"|_topk_forward|topk_?gating|topk_softmax|grouped_?(gemm|topk)|m_grouped|groupproblemshape"
    ),
    "attention": (
        r"attn|attention|fmha|flash_fwd|flash::|(\b|_|\d)mla|(\b|_|\d)pa_|reshape_and_cache"
        r"|store_kvcache|reduce_segments|batch(decode|prefill)|_fwd_(grouped_)?kernel(_stage|$)"
        r"|mqa_logits|kv_cache_update"
    ),
    "GEMM": r"gemm|gemv|^cijk_|matmul|nvjet|wvsplitk|marlin|scaled_mm|(_|::(add|b)?)mm$|linear$",
}
KINDS = ("attention", "GEMM", "MoE", "communication", OTHER, COPIES, IDLE)


def kind_of(name: str) -> str:
    return next((kind for kind, words in _KINDS.items() if re.search(words, name.lower())), OTHER)
