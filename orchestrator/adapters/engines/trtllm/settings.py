"""The keys of TensorRT-LLM's config file, and the file that orch writes for a group."""

from typing import Any

from orchestrator.adapters.engines.settings import EffectiveValue
from orchestrator.spec.plan import Group, Key

CHUNKED_PREFILL = Key("config", "enable_chunked_prefill")
CUDA_GRAPH_CONFIG = Key("config", "cuda_graph_config")
KV_CACHE_CONFIG = Key("config", "kv_cache_config")
MAX_BATCH_SIZE = Key("config", "max_batch_size")
MAX_NUM_TOKENS = Key("config", "max_num_tokens")
MAX_SEQ_LEN = Key("config", "max_seq_len")
MOE_CONFIG = Key("config", "moe_config")
SPECULATIVE_CONFIG = Key("config", "speculative_config")
TRANSCEIVER_CONFIG = Key("config", "cache_transceiver_config")

DEFAULT_MAX_NUM_TOKENS = 8192
DEFAULT_TOKENS_PER_BLOCK = 32

PARALLEL_SIZES = ("tensor_parallel_size", "moe_expert_parallel_size", "pipeline_parallel_size")
# The keys that follow from `parallel`, with the values that TensorRT-LLM assumes without them.
PLAIN_LAYOUT: dict[str, int] = dict.fromkeys(PARALLEL_SIZES, 1) | {"enable_attention_dp": False}

# These are the top-level keys of versions 1.2 and 1.3, from the reference of its LLM class.
KNOWN_KEYS = """
    allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
    batch_wait_timeout_iters batch_wait_timeout_ms cache_transceiver_config checkpoint_format
    context_parallel_size cp_config cuda_graph_config custom_tokenizer disable_flashinfer_sampling
    disable_overlap_scheduler dtype enable_attention_dp enable_autotuner enable_chunked_prefill
    enable_energy_metrics enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker
    enable_lm_head_tp_in_adp enable_lora enable_min_latency env_overrides force_dynamic_quantization
    garbage_collection_gen0_threshold gather_generation_logits gpus_per_node guided_decoding_backend
    iter_stats_max_iterations kv_cache_config kv_connector_config load_format lora_config
    max_batch_size max_beam_width max_input_len max_num_tokens max_seq_len max_stats_len
    model_kwargs moe_cluster_parallel_size moe_config moe_expert_parallel_size
    moe_tensor_parallel_size num_postprocess_workers num_serve_frontends nvfp4_gemm_config
    orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_max_requests
    pipeline_parallel_size postprocess_tokenizer_dir pp_partition print_iter_log reasoning_parser
    request_stats_max_iterations return_perf_metrics revision sampler_force_async_worker
    sampler_type scheduler_config skip_tokenizer_init sleep_config sparse_attention_config
    speculative_config stream_interval tensor_parallel_size tokenizer tokenizer_mode
    tokenizer_revision torch_compile_config trust_remote_code use_cute_dsl_blockscaling_bmm
    use_cute_dsl_blockscaling_mm
""".split()  # noqa: SIM905


def layout_keys(group: Group) -> dict[str, int]:
    """Return the keys of the config file that express the group's parallel layout."""
    return {
        "tensor_parallel_size": group.shape.stage_gpus,
        "moe_expert_parallel_size": group.shape.ep,
        "pipeline_parallel_size": group.shape.pp,
        "enable_attention_dp": group.dp_attention,
    }


def mtp_section(tokens: int) -> dict[str, Any]:
    """Return the `speculative_config` that drafts this many tokens with the model's MTP layers."""
    return {"decoding_type": "MTP", "num_nextn_predict_layers": tokens}


def config_of(group: Group) -> dict[str, Any]:
    """Return the content of the group's config file: the topology's `config` and what orch adds.

    A section that the topology gives replaces orch's section whole, since orch's fields may not
    suit it.
    """
    config: dict[str, Any] = {}
    if group.role != "server":
        config[TRANSCEIVER_CONFIG.name] = {"backend": "DEFAULT"}
    if group.mtp:
        config[SPECULATIVE_CONFIG.name] = mtp_section(group.mtp)
    # A null leaves a key of the layout out of the file, but only if the layout stays the same.
    for name, value in group.config.items():
        if value is not None or name not in PLAIN_LAYOUT:
            config[name] = value
    for name, size in layout_keys(group).items():
        if size != PLAIN_LAYOUT[name]:
            config[name] = size
    return config


def config_field(group: Group, section: Key, name: str, default: Any = None) -> EffectiveValue[Any]:
    """Return one field of a section of the group's config file, or `default` if it is not set."""
    fields = config_of(group).get(section.name)
    value = fields.get(name) if isinstance(fields, dict) else None
    return EffectiveValue(section, default if value is None else value, label=f"{section}.{name}")


def draft_tokens(config: dict[str, Any]) -> int:
    """Return how many tokens a config file drafts in each decode step, or 0 without speculation."""
    section = config.get(SPECULATIVE_CONFIG.name)
    if not (section and isinstance(section, dict)):
        return 0
    # Later versions give MTP's count as max_draft_len, the name that the other methods use.
    count = section.get("max_draft_len") or section.get("num_nextn_predict_layers") or 1
    return int(count) if isinstance(count, int) else 0
