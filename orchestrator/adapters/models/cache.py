"""How many bytes one token takes in one layer's KV cache."""

from orchestrator.adapters.models.architecture import Architecture, UnknownModelError
from orchestrator.adapters.models.quantization import FP8, NVFP4, Format
from orchestrator.adapters.models.weights import BF16, FP32

_FP8_GROUP, _FP32_BYTES = 128, 4
_DTYPES = {"fp8": FP8, "fp4": NVFP4, "nvfp4": NVFP4, "float32": FP32, "fp32": FP32}
_DTYPES |= dict.fromkeys(("bf16", "bfloat16", "fp16", "float16", "half"), BF16)


def cache_format(dtype: str) -> Format:
    """Reads an engine's name for it, such as fp8_e4m3."""
    if found := _DTYPES.get(dtype.lower().partition("_")[0]):
        return found
    raise UnknownModelError(f"orch does not know the KV cache dtype {dtype:.60}")


def plain_row(model: Architecture, attention_tp: int, stored_as: Format) -> float:
    """With more ranks than KV heads, each rank still holds a whole head."""
    if model.compress_ratios:
        return compressed_row(model) if stored_as == FP8 else model.head_dim * stored_as.bytes
    if model.is_latent:
        return (model.kv_lora_rank + model.qk_rope_head_dim) * stored_as.bytes
    return 2 * max(model.kv_heads // attention_tp, 1) * model.head_dim * stored_as.bytes


def sparse_fp8_row(model: Architecture) -> int:
    """FlashMLA's sparse kernels store scales with the FP8 values, and the rotary part in BF16."""
    return _with_scales(model.kv_lora_rank) + 2 * model.qk_rope_head_dim


def compressed_row(model: Architecture) -> int:
    """DeepSeek-V4 does the same, with a byte of scale for each 64 values."""
    return model.head_dim + model.qk_rope_head_dim + model.head_dim // 64


def indexer_row(model: Architecture) -> int:
    return _with_scales(model.index_head_dim)


def compressor_state(size: int, ratio: int) -> int:
    """A token that awaits compression is a value and a gate in FP32, twice if windows overlap."""
    return 2 * size * _FP32_BYTES * (2 if ratio == 4 else 1)


def _with_scales(values: int) -> int:
    return values + values // _FP8_GROUP * _FP32_BYTES
