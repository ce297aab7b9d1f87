"""Every engine's rules read a group's flags and variables through `GroupSettings`."""

from dataclasses import dataclass
from typing import Self

from orchestrator.adapters.engines.flag_checks import read_int
from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.plan import Group, Key, Process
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
