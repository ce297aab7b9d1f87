"""`Effective` holds the values that a group's workers will really use, under any engine."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from orchestrator.adapters.engines.settings import GroupSettings
from orchestrator.spec.plan import Key

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class EffectiveValue(Generic[T_co]):
    """This pairs a value, or None if it is unknown, with the flag or variable that sets it."""

    key: Key
    value: T_co | None
    label: str = ""  # Messages use this in place of the key, such as for a field of a JSON flag.
    forced_by: str = ""  # This names the setting that makes the engine replace the written value.
    is_open: bool = False  # The value is not set, and the engine may choose it by model and GPU.

    @property
    def name(self) -> str:
        return self.label or str(self.key)


@dataclass(frozen=True)
class Effective:
    settings: GroupSettings
    context_length: EffectiveValue[int]
    memory_fraction: EffectiveValue[str]
    requests_per_rank: EffectiveValue[int]
    dp: int
    ep: int
    ranks_per_request_limit: int  # This many DP ranks divide one max_running_requests among them.
    sizes: list[EffectiveValue[int]]  # The engine needs each of these to be at least 1.
    backends: list[EffectiveValue[str]]  # These name the kernel and transfer libraries.
    kv_format: list[EffectiveValue[object]]  # Prefill and decode must agree on these.
    convertible: Key | None = None  # The transfer may convert this part of the KV format.
    kv_pool_tokens: EffectiveValue[int] | None = None
    speculative_tokens: EffectiveValue[object] | None = None
    speculative_flags: tuple[Key, ...] = ()  # Prefill and decode should agree on these.
    needs_draft_on_prefill: bool = True  # Speculating on decode alone is known to do harm.
    # If the input and the output add up to the whole context, it drops the last token.
    reserves_a_token: bool = False
    prefill_counts_output: bool = True  # Prefill refuses a request whose output would not fit.

    @property
    def stated_requests_per_rank(self) -> int | None:
        limit = self.requests_per_rank
        return limit.value if (limit.value or 0) > 0 and self.settings.has(limit.key) else None
