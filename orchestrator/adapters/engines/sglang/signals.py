"""SGLang's metrics.

Its scheduler sets the gauges only after a prefill batch, after every `--decode-log-interval`
decode steps, and every 30 s while idle. After a prefill batch, `num_running_reqs` leaves out the
requests of that batch. Its counters and timers are always up to date, so they are preferred.
"""

from orchestrator.adapters.metrics import Signal, timer

_STAGES = "sglang:per_stage_req_latency_seconds"
_TOTAL = {"priority": ""}  # With priorities, each also has a series of its own.

SIGNALS = (
    Signal("running", "sglang:num_running_reqs", _TOTAL),
    Signal("waiting", "sglang:num_queue_reqs", _TOTAL),
    Signal("unadmitted", "sglang:num_decode_prealloc_queue_reqs", _TOTAL),
    Signal("awaiting_kv", "sglang:num_decode_transfer_queue_reqs", _TOTAL),
    Signal("sending", "sglang:num_prefill_inflight_queue_reqs", _TOTAL),
    Signal("kv_usage", "sglang:token_usage"),
    Signal("kv_tokens", "sglang:max_total_num_tokens"),
    Signal("accept_length", "sglang:spec_accept_length"),
    # This changes whenever a decode step sets the gauges, so it shows whether they are stale.
    Signal("logged_throughput", "sglang:gen_throughput"),
    Signal("prompt_tokens", "sglang:realtime_tokens_total", {"mode": "prefill_compute"}),
    Signal("cache_hits", "sglang:realtime_tokens_total", {"mode": "prefill_cache"}),
    Signal("output_tokens", "sglang:realtime_tokens_total", {"mode": "decode"}),
    Signal("output_tokens", "sglang:generation_tokens_total"),
    Signal("retractions", "sglang:num_retracted_requests_total"),
    Signal("failed_transfers", "sglang:num_transfer_failed_reqs_total"),
    *timer("request", "sglang:e2e_request_latency_seconds"),
    *timer("first_token", "sglang:time_to_first_token_seconds"),
    *timer("next_token", "sglang:inter_token_latency_seconds"),
    *timer("queue", "sglang:queue_time_seconds"),
    # The stage also has the handshake, which may wait for a busy prefill.
    *timer("admission", "sglang:kv_transfer_alloc_ms", scale=0.001),
    *timer("admission", _STAGES, stage="decode_bootstrap"),
    *timer("forward", _STAGES, stage="prefill_forward"),
    *timer("send", _STAGES, stage="prefill_transfer_kv_cache"),
    *timer("kv_wait", _STAGES, stage="decode_transferred"),
)
