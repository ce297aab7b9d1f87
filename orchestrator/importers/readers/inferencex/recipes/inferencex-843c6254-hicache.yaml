# How InferenceX's scripts offload DeepSeek-V4-Pro's KV cache to host memory, at commit 843c6254.
flags: {page-size: 256, disable-radix-cache: null}

prefill:
  flags:
    enable-hierarchical-cache: true
    hicache-io-backend: direct
    hicache-mem-layout: page_first
    hicache-ratio: 3
    hicache-storage-prefetch-policy: best_effort
    hicache-write-policy: write_through
