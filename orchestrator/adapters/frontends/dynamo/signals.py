"""Dynamo's own metrics. Its workers also pass on those of their engine."""

from orchestrator.adapters.metrics import Signal, timer

SIGNALS = (
    Signal("in_flight", "dynamo_component_inflight_requests", {"dynamo_endpoint": "generate"}),
    Signal("in_flight", "dynamo_frontend_inflight_requests"),
    Signal("output_tokens", "dynamo_frontend_output_tokens_total"),
    *timer("request", "dynamo_component_request_duration_seconds", dynamo_endpoint="generate"),
    *timer("request", "dynamo_frontend_request_duration_seconds"),
    *timer("first_token", "dynamo_frontend_time_to_first_token_seconds"),
    # It runs from prefill's first token to decode's, so it includes decode's queue.
    *timer("handover", "dynamo_component_router_kv_transfer_estimated_latency_seconds"),
)
