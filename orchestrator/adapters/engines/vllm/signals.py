"""On decode, vLLM's waiting requests and its queue time include those whose KV is on its way."""

from orchestrator.adapters.metrics import Signal, timer

SIGNALS = (
    Signal("running", "vllm:num_requests_running"),
    Signal("waiting", "vllm:num_requests_waiting_by_reason", {"reason": "capacity"}),
    Signal("waiting", "vllm:num_requests_waiting"),
    Signal("awaiting_kv", "vllm:num_requests_waiting_by_reason", {"reason": "deferred"}),
    Signal("kv_usage", "vllm:kv_cache_usage_perc"),
    Signal("kv_usage", "vllm:gpu_cache_usage_perc"),
    Signal("prompt_tokens", "vllm:prompt_tokens_by_source_total", {"source": "local_compute"}),
    Signal("prompt_tokens", "vllm:prompt_tokens_total"),
    Signal(
        "transferred_tokens",
        "vllm:prompt_tokens_by_source_total",
        {"source": "external_kv_transfer"},
    ),
    Signal("cache_hits", "vllm:prefix_cache_hits_total"),
    Signal("output_tokens", "vllm:generation_tokens_total"),
    Signal("retractions", "vllm:num_preemptions_total"),
    Signal("failed_transfers", "vllm:nixl_num_failed_transfers_total"),
    Signal("failed_transfers", "vllm:mooncake_num_failed_transfers_total"),
    Signal("drafts", "vllm:spec_decode_num_drafts_total"),
    Signal("accepted", "vllm:spec_decode_num_accepted_tokens_total"),
    *timer("request", "vllm:e2e_request_latency_seconds"),
    *timer("first_token", "vllm:time_to_first_token_seconds"),
    *timer("queue", "vllm:request_queue_time_seconds"),
    *timer("forward", "vllm:request_prefill_time_seconds"),
    *timer("transfer", "vllm:nixl_xfer_time_seconds"),
    *timer("transfer", "vllm:mooncake_xfer_time_seconds"),
)
