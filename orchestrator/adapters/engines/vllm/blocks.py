"""How vLLM lays its KV cache out: one pool of equal blocks, which groups of layers draw from."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.adapters.engines.sizer import Sizer
from orchestrator.adapters.models.cache import compressed_row, compressor_state, indexer_row
from orchestrator.adapters.models.weights import round_up

_PADDED_BELOW = 1.5  # Two kinds of layer whose counts are closer than this get one group each.
_V4_ALIGNMENT, _V4_WINDOW_BLOCK = 576, 64


class LayerGroup(NamedTuple):
    block: int  # tokens
    bytes: float  # So much of each of its blocks is used.
    window: int = 0  # With 0 it keeps every token.

    def blocks_for(self, length: int, in_flight: int) -> int:
        if not self.window:
            return math.ceil(length / self.block)
        return math.ceil(min(self.window - 1 + in_flight, length) / self.block) + 1


@dataclass(frozen=True)
class Layout:
    groups: list[LayerGroup]
    block_bytes: float

    @property
    def smallest_block(self) -> int:
        return min(group.block for group in self.groups)

    @property
    def token_bytes(self) -> float:
        """Gives what each further token of a long request takes."""
        growing = [group for group in self.groups if not group.window] or self.groups
        return sum(self.block_bytes / group.block for group in growing)

    def blocks_in(self, pool: float) -> int:
        return int(pool // self.block_bytes)

    def blocks_for(self, length: int, in_flight: int) -> int:
        return sum(group.blocks_for(length, in_flight) for group in self.groups)

    def as_printed(self, length: int, in_flight: int, *, by_bytes: bool) -> int:
        """Some releases count a request's blocks from its bytes, and so miss their padding."""
        if not by_bytes:
            return self.blocks_for(length, in_flight)
        used = sum(group.bytes * group.blocks_for(length, in_flight) for group in self.groups)
        return math.ceil(used / self.groups[0].bytes)


def plain(sizer: Sizer, stage: range, *, frees_windows: bool, spread: int) -> Layout:
    """Under context parallelism, `spread` GPUs share each block's tokens."""
    model, page = sizer.model, sizer.page_size
    windowed = sum(layer in model.windowed_layers for layer in stage) if frees_windows else 0
    counts = {0: len(stage) - windowed, model.sliding_window: windowed} if windowed else {}
    if not counts:
        size = page * sum(map(sizer.layer_bytes_per_token, stage)) or 1
        return Layout([LayerGroup(page * spread, size)], size)
    fewest, most = min(filter(None, counts.values())), max(counts.values())
    layers = most if most < _PADDED_BELOW * fewest else fewest
    size = page * layers * sizer.layer_bytes_per_token(stage[0])
    groups = [
        LayerGroup(page, size, window)
        for window, count in counts.items()
        for _ in range(math.ceil(count / layers))
    ]
    return Layout(groups, size)


def compressed(sizer: Sizer, stage: range) -> Layout:
    """DeepSeek-V4 has its compressed entries, a window, and the tokens that await compression."""
    model, page, row = sizer.model, sizer.page_size, compressed_row(sizer.model)
    ratios = [ratio for ratio in map(model.compression, stage) if ratio]
    fine, coarse = ratios.count(4), len(ratios) - ratios.count(4)

    def aligned(size: float) -> int:
        return round_up(math.ceil(size), _V4_ALIGNMENT)

    full, index = aligned(_V4_WINDOW_BLOCK * row), aligned(page / 4 * indexer_row(model))
    entries = sum(aligned(page / ratio * row) for ratio in ratios) + fine * index or full
    window = LayerGroup(_V4_WINDOW_BLOCK, len(stage) * full / 2, model.sliding_window)
    groups = [LayerGroup(page, entries), window, window]
    for count, ratio, size in ((fine, 4, full + index), (coarse, max(ratios, default=0), full)):
        tokens = max(full // compressor_state(model.head_dim, ratio) // 4 * 4, 1)
        groups += [LayerGroup(tokens, count * size, max(ratio, 8))] * bool(count)
    # Before 0.27, a block had room for as many layers of each kind as the commonest kind has.
    padding = 0 if sizer.since(0, 27) else max(coarse - fine, 0) * (full + index)
    return Layout(groups, entries + padding)
