"""The topology schema: what to serve. Any one file may give only a part of it."""

from typing import Annotated

from pydantic import Field

from orchestrator.config.schema import Schema
from orchestrator.config.settings import LaunchSettings, WorkerSettings
from orchestrator.config.values import (
    VERSION_PATTERN,
    Concurrencies,
    GpuArch,
    Layout,
    Mode,
    ParallelLayout,
    Role,
    Seconds,
    Text,
    Version,
    Words,
    matching,
    one_of,
    several,
    whole,
)

MAX_WORKERS = 4096
MAX_TOKENS = 1 << 22
MAX_REQUESTS = 1 << 24

_Mode = Annotated[Mode, one_of(Mode, "a mode")]
_Name = Annotated[
    str, matching(r"[^\x00-\x1f\x7f]{1,100}", "a name", "Give up to 100 characters on one line.")
]
_Model = Annotated[
    str,
    matching(
        r"[^\x00-\x20~.$-][^\x00-\x1f]*",
        "a model",
        "Give its hub name, or its absolute path on the nodes.",
    ),
]
_Image = Annotated[
    str, matching(r"[\w/][^\x00-\x1f]*", "a container image", "Write it like repository:tag.")
]
_VersionBound = Annotated[
    str, matching(f"(>=|<) ?{VERSION_PATTERN}", "a version bound", 'Write ">=1.0" or "<1.0".')
]


class GroupSpec(WorkerSettings):
    """The identical workers of one role."""

    workers: Annotated[int, whole(1, MAX_WORKERS)] = 1
    parallel: ParallelLayout | None = None
    mtp: Annotated[int, whole(0, 16)] | None = None


class Condition(Schema):
    """Holds for a group when every key that is given matches."""

    role: Annotated[list[Annotated[Role, one_of(Role, "a role")]], several(Role)] | None = None
    layout: (
        Annotated[list[Annotated[Layout, one_of(Layout, "a layout")]], several(Layout)] | None
    ) = None
    gpu_arch: Annotated[list[GpuArch], several(str)] | None = None
    mode: _Mode | None = None
    mtp: bool | None = None
    engine_version: _VersionBound | None = None


class Case(WorkerSettings):
    when: Condition


class SweepSpec(Schema):
    isl: Annotated[int, whole(1, MAX_TOKENS)] = 1024
    osl: Annotated[int, whole(1, MAX_TOKENS)] = 1024
    concurrency: Concurrencies = []
    range_ratio: Annotated[float, Field(ge=0, le=1)] = 0.8
    num_prompts: Annotated[int, whole(1, MAX_REQUESTS)] | None = None
    warmups: Annotated[int, whole(0, MAX_REQUESTS)] | None = None
    seed: Annotated[int, whole(0, (1 << 32) - 1)] = 0
    tokenizer: Text | None = None
    chat_template: bool | None = None
    stall_timeout: Seconds = 1800


class Topology(WorkerSettings):
    name: _Name = ""
    description: Text = ""
    extends: Annotated[list[Text], several(str)] = []
    engine: Text = "sglang"
    engine_version: Version | None = None
    model: _Model = ""
    image: _Image | None = None
    mode: _Mode = "throughput"
    prefill: GroupSpec | None = None
    decode: GroupSpec | None = None
    server: GroupSpec | None = None
    router: LaunchSettings = LaunchSettings()
    cases: list[Case] = []
    packing: bool = False
    waive: Words = []
    sweep: SweepSpec = SweepSpec()
    startup_timeout: Seconds = 3600
