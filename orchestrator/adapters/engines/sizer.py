"""A `Sizer` repeats the arithmetic by which an engine divides a model and sizes its KV cache."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from orchestrator.adapters.engines.settings import EffectiveSettings
from orchestrator.adapters.models.cache import cache_format, indexer_row, plain_row
from orchestrator.adapters.models.quantization import FP8, Format
from orchestrator.adapters.models.weights import (
    BF16,
    FP32,
    Sharding,
    StoredMatrix,
    load_weights,
    round_up,
)
from orchestrator.spec.loading.checkpoint import Checkpoint
from orchestrator.spec.plan import Key
from orchestrator.spec.schema.values import UNKNOWN_VERSION, version_key

MIB, GIB = 1 << 20, 1 << 30
# CUDA has this much less than nvidia-smi prints. It is 0.3 to 0.6% from H100 to GB300.
_DRIVER_SHARE = 0.003


class Gpu(NamedTuple):
    arch: str = ""
    memory_gib: float | None = None

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_blackwell(self) -> bool:
        return self.arch.startswith("sm10")


class Uncertainty(NamedTuple):
    """By so many bytes, the room for the KV cache may be smaller or larger than was worked out."""

    smaller: float
    larger: float


class Sizer(ABC):
    """It stands for one GPU of a group. Making one may raise UnknownModelError.

    A `stage` is the layers that the GPU holds, and a `pool` is the bytes of its KV cache.
    """

    default_version: ClassVar[str]
    cache_dtype_key: ClassVar[Key]
    # A flag that starts with one of these changes the sizes in a way that is not repeated here.
    unmodelled_flags: ClassVar[tuple[str, ...]] = ()
    # Before this release, a layer that reuses another's indexer has a cache for it all the same.
    shares_indexers_since: ClassVar[tuple[int, ...]] = ()
    # It refuses a context beyond the model's unless this is set. With None, it shortens it.
    long_context_switch: ClassVar[Key | None] = None

    def __init__(self, worker: EffectiveSettings, checkpoint: Checkpoint, gpu: Gpu) -> None:
        self.effective, self.settings, self.gpu = worker, worker.settings, gpu
        self.group, self.shape = worker.settings.group, worker.settings.group.shape
        dtype = FP32 if self.flag("dtype") in ("float", "float32") else BF16
        self.weights = load_weights(checkpoint, self.overrides, dtype, self.flag("quantization"))
        self.model = self.weights.model
        stated = self.stated_cache_dtype or "auto"
        self.cache_format = self.default_cache_format if stated == "auto" else cache_format(stated)

    def change(self, key: Key, value: object, field: str = "") -> str:
        """Returns the KEY=VALUE that changes one of the group's flags, or a field of its config."""
        name = f"flags.{key.name}" if key.kind == "flag" else f"config.{key.name}.{field}"
        return f"{self.group.role}.{name}={value}"

    @classmethod
    def fp8_cache_override(cls) -> str:
        """Returns the KEY=VALUE that gives both roles an FP8 cache, since they must agree."""
        return f"flags.{cls.cache_dtype_key.name}=fp8"

    def flag(self, name: str) -> str | None:
        return self.settings.text(Key("flag", name))

    def count(self, name: str) -> int:
        """Gives 0 for a flag that is not set, or is no positive number."""
        return max(self.settings.number(Key("flag", name)) or 0, 0)

    @property
    def has_version(self) -> bool:
        return self.settings.draft.plan.engine_version != UNKNOWN_VERSION

    def since(self, *release: int) -> bool:
        """An unknown version is sized as the default one."""
        version = self.settings.draft.plan.engine_version
        return version_key(version if self.has_version else self.default_version) >= release

    # The model, as this engine loads it.

    @property
    def overrides(self) -> Mapping[str, Any]:
        """Gives the keys of the model's config that a flag changes."""
        return {}

    @property
    @abstractmethod
    def sharding(self) -> Sharding: ...

    @cached_property
    def stages(self) -> list[range]:
        each, left = divmod(self.model.layers, self.shape.pp)
        longer = self.longer_stages(left)
        sizes = self.stated_stages or [each + (n in longer) for n in range(self.shape.pp)]
        ends = list(itertools.accumulate(sizes, initial=0))
        ends[-1] += self.has_mtp  # The draft follows the last layer.
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def longer_stages(self, count: int) -> range:
        """Says which stages take the layers that do not divide evenly."""
        return range(count)

    @property
    def stated_stages(self) -> list[int]:
        return []

    def partition(self, sizes: Iterable[object]) -> list[int]:
        """Gives the layers of each stage, or nothing if they do not make up the model."""
        found = [int(text) for size in sizes if (text := str(size).strip()[:9]).isdecimal()]
        return found if (len(found), sum(found)) == (self.shape.pp, self.model.layers) else []

    @property
    def speculation(self) -> str:
        """Gives the method's name in lower case, which is "mtp" for the model's own draft layer."""
        return "mtp" if self.group.mtp else ""

    @property
    def has_mtp(self) -> bool:
        return self.speculation == "mtp" and bool(self.model.draft_layers)

    def weight_bytes(self, stage: range) -> float:
        """Gives the bytes that the engine reports as its weights."""
        model = self.model
        rotary = (model.positions or 0) * (model.qk_rope_head_dim or model.head_dim)
        rotary *= 4 if model.compress_ratios else 1  # DeepSeek-V4 has two such tables, in FP32.
        # MLA keeps a second copy of one matrix, laid out for decoding.
        absorbed = model.kv_lora_rank * (model.qk_nope_head_dim + model.v_head_dim) * model.heads
        extras = rotary + len(stage) * absorbed / self.sharding.attention
        return self.weights.bytes_on_a_gpu(stage, self.sharding) + extras * self.weights.dtype.bytes

    def accepts_partial_blocks(self, stored: StoredMatrix) -> bool | None:
        """Tells whether it loads a slice that parts a quantization block. None means "perhaps"."""
        return stored.matrix.kind == "experts" and stored.format.name != FP8.name

    def partial_block_remedy(self, stored: StoredMatrix) -> str:
        """Says what, other than a new layout, would make it load such a slice."""
        return ""

    @property
    def regroups_attention(self) -> bool:
        """Tells whether a flag gives attention another TP than `sharding` has."""
        return False

    @property
    def accepts_uneven_experts(self) -> bool | None:
        return False

    @property
    def max_context_length(self) -> int | None:
        return self.model.positions

    @property
    def context_length(self) -> int | None:
        given, longest = self.effective.context_length.value, self.max_context_length
        if not given or given < 1:
            return longest
        return given if self.long_context_switch else min(given, longest or given)

    # The KV cache.

    @property
    def stated_cache_dtype(self) -> str | None:
        return self.settings.text(self.cache_dtype_key)

    @property
    def default_cache_format(self) -> Format:
        return FP8 if self.weights.quantization.has_fp8_cache else self.weights.dtype

    @property
    def gpu_bytes(self) -> float | None:
        """Gives the bytes that the GPU offers to programs."""
        gib = self.gpu.memory_gib
        return gib and gib * GIB * (1 if self.gpu.is_amd else 1 - _DRIVER_SHARE)

    @property
    def stated_fraction(self) -> float | None:
        try:
            fraction = float(self.stated_fraction_text or "")
        except ValueError:
            return None
        return fraction if 0 < fraction <= 1 else None

    @property
    def stated_fraction_text(self) -> str | None:
        return self.effective.memory_fraction.value

    @property
    @abstractmethod
    def memory_fraction(self) -> float:
        """Gives the memory fraction that is in force."""

    @abstractmethod
    def kv_cache_bytes(self, stage: range, loaded: float) -> float | None:
        """It is negative if the weights leave no room, and None if the GPU's size is unknown."""

    @property
    @abstractmethod
    def uncertainty(self) -> Uncertainty: ...

    @property
    @abstractmethod
    def page_size(self) -> int: ...

    def layer_bytes_per_token(self, layer: int) -> float:
        """Gives the bytes of one token in one layer."""
        model = self.model
        indexer = indexer_row(model) if self.has_indexer(layer) else 0
        row = plain_row(model, self.sharding.attention, self.cache_format) + indexer
        return row / (model.compression(layer) or math.inf) if model.compress_ratios else row

    def has_indexer(self, layer: int) -> bool:
        if self.since(*self.shares_indexers_since) or self.model.compress_ratios:
            return self.model.has_indexer(layer)
        return bool(self.model.index_head_dim)

    def bytes_per_token(self, stage: range) -> float:
        return sum(map(self.layer_bytes_per_token, stage)) or 1

    def kv_tokens(self, stage: range, pool: float) -> int:
        """Gives the capacity as the engine prints it."""
        return int(pool / self.bytes_per_token(stage)) // self.page_size * self.page_size

    def max_requests(self, stage: range, pool: float, length: int) -> int:
        """Tells how many requests of that many tokens the pool holds at once."""
        return self.kv_tokens(stage, pool) // round_up(length, self.page_size)

    def capacity_note(self, stage: range, pool: float, length: int) -> str:
        """Says why `requests` is not `tokens` over the length, if it is not."""
        return ""

    def can_start_with(self, stage: range, pool: float) -> bool:
        """Tells whether the engine accepts so small a pool for its context."""
        return True

    def unmodelled(self) -> list[str]:
        """Names the flags under which neither the weights nor the cache are as worked out here."""
        flags = (key for key in self.group.active if key.kind == "flag")
        return [str(key) for key in flags if key.name.startswith(self.unmodelled_flags)]

    def unmodelled_cache(self) -> list[str]:
        """Names what else makes the figures for the cache a rough guide only."""
        return []

    def transfer_problem(self, decode: Self) -> str | None:
        """Says why this prefill cannot send its cache to a decode with another attention TP."""
        ours, theirs = self.sharding.attention, decode.sharding.attention
        is_whole = math.gcd(ours, theirs) == min(ours, theirs)
        return None if is_whole else "ranks are paired only if one size divides the other"
