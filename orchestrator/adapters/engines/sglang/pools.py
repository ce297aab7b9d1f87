"""How SGLang divides its KV memory between whole sequences and sliding windows."""

import contextlib
import math
import sys
from dataclasses import dataclass

from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.settings import SglangSettings
from orchestrator.adapters.engines.sizer import Sizer
from orchestrator.adapters.models.cache import (
    compressed_row,
    compressor_state,
    plain_row,
    sparse_fp8_row,
)
from orchestrator.adapters.models.quantization import FP8
from orchestrator.adapters.models.weights import round_up

# From this release, the draft loads before the pool is sized, and its cache is a part of the pool.
COUNTS_THE_DRAFT = (0, 5, 14)

_WINDOW_RATIO, _V4_WINDOW_RATIO = 0.8, 0.1
_V4_REQUESTS, _V4_STATE_PAGE, _V4_FINE_RING = 256, 128, 8
_EVICTION_TOKENS = 128  # A window is trimmed only after so many more tokens.


@dataclass(frozen=True)
class Layout:
    token_bytes: float  # for each token of the capacity that is printed
    fixed_bytes: float = 0
    window_ratio: float = 0  # The window's pool has this many tokens for each of those.
    window_tokens: int = 0  # A request holds this many of them, if it is as long.

    def tokens(self, pool: float) -> int:
        return max(math.floor(round((pool - self.fixed_bytes) / self.token_bytes, 6)), 0)

    def bytes_for(self, tokens: int) -> float:
        return self.fixed_bytes + tokens * self.token_bytes

    def window_requests(self, tokens: int, length: int) -> int:
        if not self.window_ratio:
            return sys.maxsize
        return int(tokens * self.window_ratio) // min(self.window_tokens, length)


def has_window_pool(sizer: Sizer) -> bool:
    """Otherwise every layer keeps every token."""
    model = sizer.model
    has_both_kinds = 0 < len(model.windowed_layers) < model.layers
    is_supported = model.family.model_type == "gpt_oss" and sizer.since(0, 5, 8)
    return has_both_kinds and is_supported and not sizer.flag("disable-hybrid-swa-memory")


def layout_of(sizer: Sizer, settings: SglangSettings, stage: range) -> Layout:
    if sizer.model.compress_ratios:
        return _compressed(sizer, settings, stage)
    layers = [n for n in stage if n < sizer.model.layers or sizer.since(*COUNTS_THE_DRAFT)]
    if has_window_pool(sizer):
        return _windowed(sizer, settings, layers)
    return Layout(
        sum(sizer.layer_bytes_per_token(n) + _for_sparse_kernels(sizer) for n in layers) or 1
    )


def _for_sparse_kernels(sizer: Sizer) -> float:
    """Earlier releases allocate these bytes too, but do not count them."""
    model, gpu = sizer.model, sizer.gpu
    uses_flashmla = model.index_head_dim and not (gpu.is_amd or gpu.is_blackwell)
    if uses_flashmla and sizer.cache_format == FP8 and sizer.since(0, 5, 17):
        return sparse_fp8_row(model) - plain_row(model, 1, FP8)
    return 0


def _windowed(sizer: Sizer, settings: SglangSettings, layers: list[int]) -> Layout:
    windowed = sum(
        sizer.layer_bytes_per_token(n) for n in layers if n in sizer.model.windowed_layers
    )
    full = sum(map(sizer.layer_bytes_per_token, layers)) - windowed
    has_radix = not (sizer.flag("disable-radix-cache") or settings.role == "decode")
    is_capped = sizer.since(0, 5, 14) and settings.has(names.MAX_RUNNING_REQUESTS)
    if is_capped and full and not has_radix:
        each = sizer.model.sliding_window + _EVICTION_TOKENS + 2 * sizer.page_size
        prefilling = 2 * (settings.chunk_per_rank or 0)
        return Layout(full, (each * settings.requests_per_rank + prefilling) * windowed)
    ratio = _ratio(sizer, _WINDOW_RATIO)
    return Layout(full + ratio * windowed or 1, 0, ratio, _held(sizer))


def _compressed(sizer: Sizer, settings: SglangSettings, stage: range) -> Layout:
    model, row = sizer.model, compressed_row(sizer.model)
    layers = [n for n in stage if n < model.layers]
    compressed = sum(bool(model.compression(n)) for n in layers)
    indexed = sum(map(model.has_indexer, layers))
    whole = sum(map(sizer.layer_bytes_per_token, layers))

    # Each page of the window has a ring of tokens that await compression.
    rings = 2 if sizer.speculation else 1
    fine = indexed * sum(compressor_state(n, 4) for n in (model.head_dim, model.index_head_dim))
    coarse = (compressed - indexed) * compressor_state(model.head_dim, _V4_STATE_PAGE)
    fixed = 0.0
    if sizer.since(0, 5, 15):
        requests = sizer.count(names.MAX_RUNNING_REQUESTS.name) or _V4_REQUESTS
        window = row * len(layers) + rings * fine * _V4_FINE_RING / sizer.page_size
        fixed = rings * coarse * (requests // settings.dp + 2) * _V4_STATE_PAGE
    else:
        window = row * (len(layers) + 1) + rings * (fine * _V4_FINE_RING / _V4_STATE_PAGE + coarse)
    ratio, for_draft = _ratio(sizer, _V4_WINDOW_RATIO), 1 + sizer.has_mtp / model.layers
    return Layout((whole + ratio * window) * for_draft or 1, fixed, ratio, _held(sizer))


def _held(sizer: Sizer) -> int:
    """Before 1.0, prefill refuses a prompt that the window's pool could not hold whole."""
    if sizer.group.role == "prefill" and not sizer.since(1):
        return sys.maxsize
    return round_up(sizer.model.sliding_window, sizer.page_size) + sizer.page_size


def _ratio(sizer: Sizer, default: float) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (ratio := float(sizer.flag("swa-full-tokens-ratio") or "")) <= 1:
            return ratio
    return default
