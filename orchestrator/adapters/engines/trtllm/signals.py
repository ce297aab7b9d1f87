"""TensorRT-LLM has its gauges only from 1.3, and with `enable_iter_perf_stats`."""

from orchestrator.adapters.metrics import Signal, timer

_UNPREFIXED = (
    *timer("request", "e2e_request_latency_seconds"),
    *timer("first_token", "time_to_first_token_seconds"),
    *timer("queue", "request_queue_time_seconds"),
)
SIGNALS = (
    Signal("running", "trtllm_num_requests_running"),
    Signal("waiting", "trtllm_num_requests_waiting"),
    Signal("kv_usage", "trtllm_kv_cache_utilization"),
    Signal("accept_length", "trtllm_spec_decode_acceptance_length"),
    Signal("prompt_tokens", "trtllm_prompt_tokens_total"),
    Signal("output_tokens", "trtllm_generation_tokens_total"),
    *(signal._replace(metric=f"trtllm_{signal.metric}") for signal in _UNPREFIXED),
    *_UNPREFIXED,  # 1.1 has no prefix.
)
