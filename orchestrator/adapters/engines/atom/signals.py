"""ATOM has metrics from August 2026. They are summed over its DP ranks, and up to 10 s old."""

from orchestrator.adapters.metrics import Signal

SIGNALS = (
    Signal("running", "atom:requests_running"),
    Signal("waiting", "atom:requests_waiting"),
    Signal("awaiting_kv", "atom:requests_parked_kv_load"),
    Signal("kv_usage", "atom:kv_cache_usage_ratio"),
    Signal("prompt_tokens", "atom:prompt_tokens_total"),
    Signal("cache_hits", "atom:prefix_cache_cached_tokens_total"),
    Signal("output_tokens", "atom:generation_tokens_total"),
    Signal("retractions", "atom:preemptions_total"),
    Signal("drafts", "atom:mtp_decode_steps_total"),
    Signal("accepted", "atom:mtp_accepted_tokens_total"),
)
