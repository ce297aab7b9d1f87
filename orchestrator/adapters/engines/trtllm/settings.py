"""TensorRT-LLM's config file, as orch writes it and as its rules read it."""

from typing import Any

import yaml

from orchestrator.adapters.engines.settings import EffectiveValue
from orchestrator.spec.plan import Group, Key
from orchestrator.spec.yaml.writer import FAST_DUMPER

BATCH = Key("config", "max_batch_size")
CHUNKING = Key("config", "enable_chunked_prefill")
CONTEXT = Key("config", "max_seq_len")
KV_CACHE = Key("config", "kv_cache_config")
SPECULATION = Key("config", "speculative_config")
STEP_TOKENS = Key("config", "max_num_tokens")
TRANSCEIVER = Key("config", "cache_transceiver_config")
SIZES = ("tensor_parallel_size", "moe_expert_parallel_size", "pipeline_parallel_size")
# The keys that follow from `parallel`, with the values that TensorRT-LLM assumes without them.
PLAIN_LAYOUT: dict[str, int] = dict.fromkeys(SIZES, 1) | {"enable_attention_dp": False}

# These are the top-level keys of versions 1.2 and 1.3, from the reference of its LLM class.
KEYS = """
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
# These fields are easily written at the top by a slip of indentation.
SECTIONS = {
    "free_gpu_memory_fraction": KV_CACHE.name,
    "enable_block_reuse": KV_CACHE.name,
    "tokens_per_block": KV_CACHE.name,
    "max_tokens_in_buffer": TRANSCEIVER.name,
    "decoding_type": SPECULATION.name,
    "num_nextn_predict_layers": SPECULATION.name,
    "enable_padding": "cuda_graph_config",
    "batch_sizes": "cuda_graph_config",
}


def config_of(group: Group) -> dict[str, Any]:
    """A section that the topology gives replaces orch's own, whose fields may not suit it."""
    implied: dict[str, Any] = {}
    if group.role != "server":
        implied[TRANSCEIVER.name] = {"backend": "DEFAULT"}
    if group.mtp:
        implied[SPECULATION.name] = mtp_section(group.mtp)
    given = {k: v for k, v in group.config.items() if k not in PLAIN_LAYOUT or v is not None}
    # A null leaves a key of the layout out of the file, but only if the layout stays the same.
    needed = {k: v for k, v in layout_keys(group).items() if v != PLAIN_LAYOUT[k]}
    return implied | given | needed


def layout_keys(group: Group) -> dict[str, int]:
    shape = group.shape
    values = (shape.stage_gpus, shape.ep, shape.pp, group.dp_attention)
    return dict(zip(PLAIN_LAYOUT, values, strict=True))


def mtp_section(tokens: int) -> dict[str, Any]:
    return {"decoding_type": "MTP", "num_nextn_predict_layers": tokens}


def config_text(group: Group) -> str:
    return yaml.dump(config_of(group), Dumper=FAST_DUMPER, allow_unicode=True)


def field(group: Group, section: Key, name: str, default: Any = None) -> EffectiveValue[Any]:
    fields = config_of(group).get(section.name)
    value = fields.get(name) if isinstance(fields, dict) else None
    return EffectiveValue(section, default if value is None else value, f"{section}.{name}")


def draft_tokens(config: dict[str, Any]) -> int:
    """Later versions give MTP's count under the name that the other methods use."""
    given = config.get(SPECULATION.name)
    fields = given if isinstance(given, dict) else {}
    count = fields.get("max_draft_len") or fields.get("num_nextn_predict_layers") or bool(fields)
    return int(count) if isinstance(count, int) else 0
