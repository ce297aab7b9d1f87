"""How vLLM lays out its KV cache: one pool of equal blocks, from which groups of layers draw."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.adapters.engines.sizer import Sizer
from orchestrator.adapters.models.architecture import INDEXED_RATIO
from orchestrator.adapters.models.kv_cache import (
    compressor_state_bytes,
    indexer_bytes,
    v4_fp8_entry_bytes,
)
from orchestrator.adapters.models.weights import round_up

# If the larger of two kinds of layer is under this multiple of the smaller, vLLM pads the smaller
# kind, so that each kind is one group.
_PADDING_THRESHOLD = 1.5
_V4_PAGE_ALIGNMENT = 576  # DeepSeek-V4 rounds each layer's page up to a multiple of these bytes.
_V4_SWA_BLOCK_SIZE = 64
_V4_MIN_STATE_WINDOW = 8


class KVCacheGroup(NamedTuple):
    """A set of layers that share one block table, as in vLLM's `KVCacheGroupSpec`."""

    block_size: int  # The tokens in one block.
    page_bytes: float  # The bytes of each block that the group uses. The rest is padding.
    window: int = 0  # The sliding window in tokens, or 0 if the layers keep every token.

    def blocks_for(self, length: int, in_flight: int) -> int:
        """Return the most blocks that one request of `length` tokens holds in this group.

        `in_flight` is the number of its tokens that may be in steps that have not ended.
        """
        if not self.window:
            return math.ceil(length / self.block_size)
        tokens = min(self.window - 1 + in_flight, length)
        return math.ceil(tokens / self.block_size) + 1  # A window may start inside a block.


@dataclass(frozen=True)
class BlockPool:
    """The size of vLLM's KV blocks on one GPU, and the groups of layers that take them."""

    groups: list[KVCacheGroup]
    block_bytes: float

    @property
    def smallest_block_size(self) -> int:
        return min(group.block_size for group in self.groups)

    @property
    def bytes_per_token(self) -> float:
        """The bytes that each further token of a long request takes, once its windows are full."""
        growing = [group for group in self.groups if not group.window] or self.groups
        return sum(self.block_bytes / group.block_size for group in growing)

    def blocks_in(self, cache_bytes: float) -> int:
        """Return the `num_blocks` of a KV cache of this size."""
        return int(cache_bytes // self.block_bytes)

    def blocks_for(self, length: int, in_flight: int) -> int:
        """Return the most blocks that one request of `length` tokens holds, in all the groups."""
        return sum(group.blocks_for(length, in_flight) for group in self.groups)

    def blocks_by_bytes(self, length: int, in_flight: int) -> int:
        """Return a request's blocks as vLLM 0.21 to 0.26 counts them for its log.

        Those releases divide the request's bytes by the size of a block, and so miss the padding.
        """
        used = sum(group.page_bytes * group.blocks_for(length, in_flight) for group in self.groups)
        return math.ceil(used / self.groups[0].page_bytes)


def uniform_pool(sizer: Sizer, stage: range) -> BlockPool:
    """Return the block pool of a GPU on which all layers keep every token, in one group."""
    block_bytes = sizer.page_size * sum(map(sizer.layer_bytes_per_token, stage)) or 1
    # Under decode context parallelism, several GPUs each hold a part of one block's tokens.
    dcp_size = sizer.int_flag("decode-context-parallel-size") or 1
    return BlockPool([KVCacheGroup(sizer.page_size * dcp_size, block_bytes)], block_bytes)


def hybrid_pool(sizer: Sizer, stage: range) -> BlockPool:
    """Return the block pool of a GPU that has sliding-window layers, and perhaps full ones too.

    Every group must have the same number of layers, so that all blocks are of one size.
    """
    model = sizer.model
    windowed = sum(layer in model.windowed_layers for layer in stage)
    layers_by_window = {0: len(stage) - windowed, model.sliding_window: windowed}
    counts = [count for count in layers_by_window.values() if count]
    group_size = max(counts) if max(counts) < _PADDING_THRESHOLD * min(counts) else min(counts)
    block_bytes = sizer.page_size * group_size * sizer.layer_bytes_per_token(stage[0])
    groups = []
    for window, count in layers_by_window.items():
        group = KVCacheGroup(sizer.page_size, block_bytes, window)
        groups += [group] * math.ceil(count / group_size)
    return BlockPool(groups, block_bytes)


def deepseek_v4_pool(sizer: Sizer, stage: range) -> BlockPool:
    """Return the block pool of DeepSeek-V4, whose c4 and c128 layers compress 4 and 128 tokens.

    One group has the compressed entries, and two have the sliding windows of half the layers each.
    Each kind of layer also has a group for its compressor's state: the tokens not yet compressed.
    """
    model = sizer.model
    block_size = sizer.page_size
    ratios = [ratio for ratio in map(model.compress_ratio, stage) if ratio]
    c4_layers = ratios.count(INDEXED_RATIO)
    c128_layers = len(ratios) - c4_layers

    # A page is one layer's part of a block, in bytes.
    entry_bytes = v4_fp8_entry_bytes(model)
    swa_page = _aligned(_V4_SWA_BLOCK_SIZE * entry_bytes)
    indexer_page = _aligned(block_size / INDEXED_RATIO * indexer_bytes(model))
    compressed_pages = sum(_aligned(block_size / ratio * entry_bytes) for ratio in ratios)
    block_bytes = (compressed_pages + c4_layers * indexer_page) or swa_page

    def state_group(ratio: int, page_bytes: int) -> KVCacheGroup:
        # A block has as many waiting tokens as fit in a window's page, in multiples of 4.
        tokens = swa_page // compressor_state_bytes(model.head_dim, ratio) // 4 * 4
        return KVCacheGroup(max(tokens, 1), page_bytes, window=max(ratio, _V4_MIN_STATE_WINDOW))

    swa_group = KVCacheGroup(_V4_SWA_BLOCK_SIZE, len(stage) * swa_page / 2, model.sliding_window)
    groups = [KVCacheGroup(block_size, block_bytes), swa_group, swa_group]
    if c4_layers:
        groups.append(state_group(INDEXED_RATIO, c4_layers * (swa_page + indexer_page)))
    if c128_layers:
        groups.append(state_group(max(ratios), c128_layers * swa_page))
    if not sizer.since(0, 27):
        # A block then has space for as many c4 layers as c128 layers, if those are more.
        block_bytes += max(c128_layers - c4_layers, 0) * (swa_page + indexer_page)
    return BlockPool(groups, block_bytes)


def _aligned(page_bytes: float) -> int:
    return round_up(math.ceil(page_bytes), _V4_PAGE_ALIGNMENT)
