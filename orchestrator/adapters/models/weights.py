"""Works out how many bytes of a model's weights lie on one GPU."""

import functools
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.adapters.models import matrices
from orchestrator.adapters.models.architecture import Architecture, flat_config, read_architecture
from orchestrator.adapters.models.matrices import Kind, Matrix
from orchestrator.adapters.models.quantization import (
    Format,
    Quantization,
    quantized_while_loading,
    read_quantization,
)
from orchestrator.spec.loading.checkpoint import Checkpoint

BF16, FP32 = Format("BF16", 2), Format("FP32", 4)


@dataclass(frozen=True)
class Sharding:
    """Among how many GPUs an engine divides each kind of matrix."""

    attention: int = 1
    dense: int = 1
    shared: int = 1
    embedding: int = 1
    head: int = 1
    experts: int = 1  # So many GPUs each hold a slice of one expert.
    ep: int = 1
    redundant_experts: int = 0
    # Kernels pad an expert's slice and its depth to multiples of these, by the format's name.
    padding: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    def shards(self, kind: Kind, model: Architecture) -> int:
        if kind == "kv":
            return min(self.attention, model.kv_heads)
        return 1 if kind == "whole" else int(getattr(self, kind))


class StoredMatrix(NamedTuple):
    """A matrix with its format. Its name is dropped, so that equal layers can be counted."""

    matrix: Matrix
    format: Format
    part: str  # as `Checkpoint.sizes` names it


class Weights:
    """A model as an engine loads it."""

    def __init__(
        self,
        model: Architecture,
        quantization: Quantization,
        dtype: Format,
        corrections: Mapping[str, float],
    ) -> None:
        self.model, self.quantization, self.dtype = model, quantization, dtype
        self.corrections = corrections  # They scale each part to the checkpoint's true size.
        self._layers = [
            self._stored(matrices.of_layer(model, n), is_draft=n == model.layers)
            for n in range(model.layers + 1)
        ]
        self.matrices_in = functools.cache(self._held)

    def _held(self, layers: range) -> Counter[StoredMatrix]:
        """Counts the matrices of a pipeline stage that has these layers."""
        is_first, is_last = 0 in layers, self.model.layers - 1 in layers
        outside = matrices.outside_layers(self.model, is_first=is_first, is_last=is_last)
        return Counter([*self._stored(outside), *(s for n in layers for s in self._layers[n])])

    def bytes_on_a_gpu(self, layers: range, sharding: Sharding) -> float:
        return sum(
            size * self.corrections.get(part, 1)
            for part, size in self.bytes_by_part(layers, sharding).items()
        )

    def bytes_by_part(self, layers: range, sharding: Sharding) -> dict[str, float]:
        sizes: dict[str, float] = {}
        for (matrix, stored_as, part), count in self.matrices_in(layers).items():
            width = math.ceil(matrix.width / sharding.shards(matrix.kind, self.model))
            depth, copies = matrix.depth, count * matrix.copies
            if matrix.kind == "experts":
                copies *= math.ceil((self.model.experts + sharding.redundant_experts) / sharding.ep)
                width, depth = map(
                    round_up, (width, depth), sharding.padding.get(stored_as.name, (1, 1))
                )
            sizes[part] = sizes.get(part, 0) + copies * width * depth * stored_as.bytes
        return sizes

    @functools.cached_property
    def format(self) -> Format:
        """The format of most of the weights, by which people name a checkpoint."""
        middle = self._layers[self.model.layers // 2]
        return next(s.format for s in middle if s.matrix.kind in ("experts", "dense"))

    def _stored(self, listed: Iterable[Matrix], *, is_draft: bool = False) -> list[StoredMatrix]:
        parts = {"experts": "experts", "embedding": "vocabulary", "head": "vocabulary"}
        return [
            StoredMatrix(
                matrix._replace(module=""),
                (matrix.module and self.quantization.format_of(matrix.module)) or self.dtype,
                "draft" if is_draft else parts.get(matrix.kind, "rest"),
            )
            for matrix in listed
        ]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def load_weights(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], dtype: Format, method: str | None
) -> Weights:
    """Raises UnknownModelError.

    `overrides` are the keys of the config that a flag changes, and `method` is --quantization.
    """
    stated = flat_config(checkpoint.config)
    changes = {key: value for key, value in flat_config(overrides).items() if value is not None}
    return _load(json.dumps([stated, changes, checkpoint.sizes]), dtype, method)


@functools.lru_cache(maxsize=16)  # Each rule, role and entry of a suite asks for the same.
def _load(facts: str, dtype: Format, method: str | None) -> Weights:
    stated, changes, sizes = json.loads(facts)
    model, quantization = read_architecture(stated | changes), read_quantization(stated | changes)
    corrections = _corrections(stated, sizes) if sizes else {}
    if method and not quantization.rules:
        online = quantized_while_loading(method)
        # Shards that are smaller than their config says have been quantized already.
        quantization = online if corrections.get("rest", 1) > 0.9 else quantization
    return Weights(model, quantization, dtype, corrections)


def _corrections(stated: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, float]:
    """The vocabulary needs none, and a checkpoint may store it twice."""
    model = read_architecture(stated)
    on_disk = Weights(model, read_quantization(stated), FP32 if "32" in model.dtype else BF16, {})
    expected = on_disk.bytes_by_part(range(model.layers + 1), Sharding())
    expected["draft"] *= max(model.draft_layers, 1)
    parts = sizes.keys() & expected.keys() - {"vocabulary"}
    return {part: sizes[part] / expected[part] for part in parts}
