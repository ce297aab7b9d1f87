"""This module reads a group's settings as SGLang will, with its defaults and silent rewrites."""

import contextlib
from pathlib import Path

from orchestrator.adapters.catalog import catalog_versions
from orchestrator.adapters.engines.settings import EffectiveSettings, EffectiveValue, GroupSettings
from orchestrator.adapters.engines.sglang import names
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.schema.values import version_key

DEFAULT_DISPATCH_TOKENS = 4096
DEFAULT_SPECULATIVE_REQUESTS = 48
# SGLang caps a rank's running requests within this range, by the size of its KV cache.
RANK_REQUESTS_CAP = range(2048, 4096 + 1)

_SIZES = (
    "context-length", "dp-size", "attn-dp-size", "ep-size", "max-total-tokens", "page-size",
    "pp-size", "stream-interval", "tokenizer-worker-num", "gpu-id-step",
)  # fmt: skip
_BACKENDS = (names.ATTENTION_BACKEND, names.A2A_BACKEND, names.TRANSFER_BACKEND)
_KV_FORMAT = (Key("flag", "kv-cache-dtype"), names.TRANSFER_BACKEND)

# These backends take only these page sizes, and SGLang replaces any other with the first.
_PAGE_SIZES = {
    "flashmla": (64,),
    "cutlass_mla": (128,),
    "trtllm_mla": (64, 32),
    "tokenspeed_mla": (64, 32),
    "cutedsl_mla": (64, 32),
    "trtllm_mha": (64, 16, 32),
    "hpc_ops": (64,),
}
_PAGED_IN_PREFILL = ("trtllm_mha", "cutedsl_mla", "hpc_ops")  # The others count only for decode.
_UNPAGED = ("fa3", "flashinfer", "triton", "aiter", "torch_native")

AITER_MEMORY_SCALE = 0.85  # SGLang applies this to its memory fraction above the next context.
AITER_SHORT_CONTEXT = 8192
HONOR_FRACTION = "SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION"


class SglangSettings(GroupSettings):
    @property
    def is_v1(self) -> bool:
        return version_key(self.draft.plan.engine_version) >= (1,)

    @property
    def has_catalog(self) -> bool:
        """Whether the rules were checked against the source of this very version."""
        known = catalog_versions(Path(__file__).with_name("catalogs"), "sglang")
        return version_key(self.draft.plan.engine_version) in map(version_key, known)

    def is_true(self, variable: str, default: bool = False) -> bool:
        text = self.text(Key("env", variable))
        return default if text is None else text.lower() in ("true", "1")

    @property
    def dp(self) -> int:
        """Counts the ranks of DP attention."""
        if self.is_v1:
            return max(self.number(names.ATTENTION_DP_SIZE) or 1, 1)
        return max(self.number(names.DP_SIZE) or 1, 1) if self.has(names.DP_ATTENTION) else 1

    @property
    def replicas(self) -> int:
        """Counts the whole copies of the model inside one worker."""
        is_attention = not self.is_v1 and self.has(names.DP_ATTENTION)
        return 1 if is_attention else max(self.number(names.DP_SIZE) or 1, 1)

    @property
    def has_a2a(self) -> bool:
        return self.text(names.A2A_BACKEND) not in (None, "none")

    @property
    def has_mori_a2a(self) -> bool:
        return self.text(names.A2A_BACKEND) == "mori"

    @property
    def ep(self) -> int:
        return (
            self.group.shape.stage_gpus if self.has_a2a else max(self.number(names.EP_SIZE) or 1, 1)
        )

    @property
    def draft_tokens(self) -> int:
        """Counts the tokens that each request puts through one decode step."""
        if not self.has(names.SPECULATIVE_ALGORITHM):
            return 1
        steps = self.number(names.SPECULATIVE_STEPS)
        if steps and self.number(names.SPECULATIVE_TOP_K) == 1:
            return steps + 1
        return self.number(names.DRAFT_TOKENS) or (steps or 0) + 1

    @property
    def requests_per_rank(self) -> int:
        requests = self.number(names.MAX_RUNNING_REQUESTS)
        if requests is None and not self.has(names.SPECULATIVE_ALGORITHM):
            return RANK_REQUESTS_CAP[0]
        requests = DEFAULT_SPECULATIVE_REQUESTS if requests is None else requests
        return min(requests // self.dp, RANK_REQUESTS_CAP[-1])

    @property
    def chunk_per_rank(self) -> int | None:
        """Returns None where SGLang does not chunk, or chooses the size by the GPU's memory."""
        chunk = self.number(names.CHUNKED_PREFILL_SIZE)
        return chunk // self.dp if chunk and chunk > 0 and self.role != "decode" else None

    @property
    def dispatch_tokens(self) -> int:
        given = self.number(names.DISPATCH_TOKENS)
        return DEFAULT_DISPATCH_TOKENS if given is None else given

    @property
    def has_graphs(self) -> bool:
        off = ("disable-cuda-graph", "disable-decode-cuda-graph")
        return not any(self.has(Key("flag", name)) for name in off)

    @property
    def graph_sizes(self) -> list[int]:
        words = self.group.active[self.graph_key].value if self.has(self.graph_key) else ()
        return [int(w[:18]) for w in words if w.isdecimal()] if isinstance(words, tuple) else []

    @property
    def graph_key(self) -> Key:
        return Key("flag", "cuda-graph-bs-decode" if self.is_v1 else "cuda-graph-bs")

    @property
    def page_size(self) -> EffectiveValue[int]:
        size, forced_by = self.number(names.PAGE_SIZE), ""
        both = self.text(names.ATTENTION_BACKEND)
        decode, prefill = (
            self.text(Key("flag", f"{x}-attention-backend")) for x in ("decode", "prefill")
        )
        for backend in filter(
            None, (both, decode, prefill if prefill in _PAGED_IN_PREFILL else None)
        ):
            allowed = _PAGE_SIZES.get(backend, ())
            is_newly_allowed = self.is_v1 and (backend, size) == ("trtllm_mha", 128)
            if allowed and size not in allowed and not is_newly_allowed:
                size, forced_by = allowed[0], backend
        is_open = size is None and (decode or both) not in _UNPAGED
        return EffectiveValue(names.PAGE_SIZE, size, forced_by=forced_by, is_open=is_open)

    @property
    def memory_fraction(self) -> EffectiveValue[str]:
        """A context that is not set is the model's own, which is taken to be a long one."""
        key, given = names.MEMORY_FRACTION, self.text(names.MEMORY_FRACTION)
        is_short = 0 < (self.number(names.CONTEXT_LENGTH) or 0) <= AITER_SHORT_CONTEXT
        is_spared = is_short or (self.is_v1 and self.is_true(HONOR_FRACTION))
        with contextlib.suppress(ValueError):
            is_aiter = self.text(names.ATTENTION_BACKEND) == "aiter"
            if given and 0 < float(given) <= 1 and is_aiter and not is_spared:
                return EffectiveValue(
                    key, f"{float(given) * AITER_MEMORY_SCALE:.4g}", forced_by="aiter"
                )
        return EffectiveValue(key, given)

    def effective(self) -> EffectiveSettings:
        pool = names.MAX_TOTAL_TOKENS
        sizes = (*(Key("flag", name) for name in _SIZES), names.DISPATCH_TOKENS)
        speculative = (key for key in self.group.active if key.name.startswith("speculative-"))
        return EffectiveSettings(
            settings=self,
            context_length=EffectiveValue(names.CONTEXT_LENGTH, self.number(names.CONTEXT_LENGTH)),
            memory_fraction=self.memory_fraction,
            requests_per_rank=EffectiveValue(names.MAX_RUNNING_REQUESTS, self.requests_per_rank),
            dp=self.dp,
            ep=self.ep,
            ranks_per_request_limit=self.dp,
            sizes=[EffectiveValue(key, self.number(key)) for key in sizes],
            backends=[EffectiveValue(key, self.text(key)) for key in _BACKENDS],
            kv_format=[self.page_size, *(EffectiveValue(k, self.text(k)) for k in _KV_FORMAT)],
            kv_pool_tokens=EffectiveValue(pool, self.number(pool)),
            speculative_flags=tuple(speculative),
            needs_draft_on_prefill=version_key(self.draft.plan.engine_version) >= (0, 5, 12),
            reserves_a_token=True,
        )


each_complete_group = SglangSettings.of_complete_groups


def each_group(draft: Draft) -> list[SglangSettings]:
    return [SglangSettings(draft, group) for group in draft.plan.groups]
