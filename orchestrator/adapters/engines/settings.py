"""Every engine's rules read a group's flags and variables through `GroupSettings`."""

import json
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from orchestrator.adapters.catalog import read_int
from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.plan import Group, Key, Process, Value
from orchestrator.spec.plan.rules import Draft

GPU_MASKS = [Key("env", f"{runtime}_VISIBLE_DEVICES") for runtime in ("HIP", "ROCR", "CUDA")]


def gpu_mask(rank: Process) -> dict[str, str]:
    """For an engine that counts from the first GPU that it sees. HIP reads CUDA's variable too."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, rank.gpus))} if rank.gpus[0] else {}


@dataclass(frozen=True)
class GroupSettings:
    draft: Draft
    group: Group

    @classmethod
    def of_complete_groups(cls, draft: Draft) -> list[Self]:
        """Skips a group with a setting that could not be computed, as defaults would mislead."""
        return [cls(draft, group) for group in draft.plan.groups if group.is_complete]

    @property
    def role(self) -> str:
        return self.group.role

    @property
    def generates(self) -> bool:
        return self.role != "prefill"

    @property
    def ranks(self) -> list[Process]:
        return [process for process in self.draft.plan.ranks if process.role == self.role]

    def has(self, key: Key) -> bool:
        return key in self.group.active

    def text(self, key: Key) -> str | None:
        return self.group.text(key)

    def number(self, key: Key) -> int | None:
        """Returns None for a value that is not set or is not a whole number."""
        return read_int(self.text(key) or "")

    def origin(self, *keys: Key) -> Origin:
        """Returns where the last of these keys was written, since that is the likeliest culprit."""
        files = [layer.node.file for layer in self.draft.topology.files]
        order = [*self.draft.topology.engine_files, *files, self.draft.cluster.node.file, "--set"]
        found = [s.origin for s in self.group.settings if s.key in keys and s.origin.file in order]
        fallback = self.draft.topology.node.origin(self.role)
        return max(found, key=lambda origin: order.index(origin.file), default=fallback)

    def set_limit(self, limit: str, value: int) -> str:
        """Returns the option that gives this group the limit, for use in a remedy."""
        return f"--set {self.role}.limits.{limit}={value}"


each_complete_group = GroupSettings.of_complete_groups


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
class EffectiveSettings:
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


def as_map(value: object) -> dict[str, Any]:
    """Returns the value as a map, which is empty if the value is not a JSON map."""
    try:
        found = json.loads(value[0]) if isinstance(value, tuple) else value
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def json_flag(group: Group, key: Key) -> dict[str, Any]:
    return as_map(group.active[key].value) if key in group.active else {}


def as_flag(content: dict[str, Any]) -> Value:
    return (json.dumps(content, ensure_ascii=False),)
