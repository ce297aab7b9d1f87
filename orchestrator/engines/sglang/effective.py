"""A group's settings as SGLang will understand them, after its defaults and silent rewrites."""

from dataclasses import dataclass

from orchestrator.config.values import version_key
from orchestrator.diagnostics import Origin
from orchestrator.engines.flag_checks import read_int
from orchestrator.engines.sglang import names
from orchestrator.plan import Group, Key
from orchestrator.plan.rules import Draft

DEFAULT_DISPATCH_TOKENS = 4096
DEFAULT_SPECULATIVE_REQUESTS = 48
# Whatever is asked for, a rank runs at most this many requests: where in the range depends on
# the size of its KV cache.
RANK_REQUESTS_CAP = range(2048, 4096 + 1)


@dataclass(frozen=True)
class Effective:
    draft: Draft
    group: Group

    @property
    def role(self) -> str:
        return self.group.role

    @property
    def is_v1(self) -> bool:
        return version_key(self.draft.plan.engine_version) >= (1,)

    def has(self, key: Key) -> bool:
        return key in self.group.active

    def text(self, key: Key) -> str | None:
        return self.group.text(key)

    def number(self, key: Key) -> int | None:
        """None if it is not set, or is not a number, which another rule reports."""
        return read_int(self.text(key) or "")

    def is_true(self, variable: str, default: bool = False) -> bool:
        text = self.text(Key("env", variable))
        return default if text is None else text.lower() in ("true", "1")

    def origin(self, *keys: Key) -> Origin:
        """Where the last to be written of these was set, since that is the likeliest culprit."""
        files = [layer.node.file for layer in self.draft.topology.files]
        order = [*files, self.draft.cluster.node.file, "--set"]
        found = [s.origin for s in self.group.settings if s.key in keys and s.origin.file in order]
        fallback = self.draft.topology.node.origin(self.role)
        return max(found, key=lambda origin: order.index(origin.file), default=fallback)

    @property
    def dp(self) -> int:
        """The ranks of DP attention."""
        if self.is_v1:
            return max(self.number(names.ATTENTION_DP_SIZE) or 1, 1)
        return max(self.number(names.DP_SIZE) or 1, 1) if self.has(names.DP_ATTENTION) else 1

    @property
    def replicas(self) -> int:
        """Whole copies of the model inside one worker."""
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
        return self.group.gpus if self.has_a2a else max(self.number(names.EP_SIZE) or 1, 1)

    @property
    def generates(self) -> bool:
        return self.role != "prefill"

    @property
    def draft_tokens(self) -> int:
        """Tokens that each request puts through one decode step."""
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
        """None where SGLang does not chunk, or chooses the size by the GPU's memory."""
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

    def set_limit(self, limit: str, value: int) -> str:
        """The one-line change that a remedy names."""
        return f"--set {self.role}.limits.{limit}={value}"


def each_group(draft: Draft) -> list[Effective]:
    return [Effective(draft, group) for group in draft.plan.groups]


def each_sound_group(draft: Draft) -> list[Effective]:
    """Leaves out a group with a setting that could not be computed: its defaults would mislead."""
    return [found for found in each_group(draft) if found.group.is_complete]


def each_pair(draft: Draft) -> list[tuple[Effective, Effective]]:
    groups = each_sound_group(draft)
    return [(groups[0], groups[1])] if len(groups) == 2 else []
