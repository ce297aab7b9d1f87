"""The topology schema: what to serve. Any one file may give only a part of it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from orchestrator.spec.config.cluster import Directives
from orchestrator.spec.config.gpus import GpuArch
from orchestrator.spec.config.parallel import ParallelLayout
from orchestrator.spec.config.schema import BadValueError, Schema, describe
from orchestrator.spec.config.serving import (
    Frontend,
    FrontendSpec,
    Hosts,
    Image,
    RouterSpec,
    Services,
)
from orchestrator.spec.config.settings import Argv, ModelConfig, Script, WorkerSettings
from orchestrator.spec.config.sweep import Eval, SizedFor, Sweep
from orchestrator.spec.config.values import (
    VERSION_PATTERN,
    Layout,
    Mode,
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
MAX_MTP = 16

_Mode = Annotated[Mode, one_of(Mode, "a mode")]
Name = Annotated[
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
_VersionBound = Annotated[
    str, matching(f"(>=|<) ?{VERSION_PATTERN}", "a version bound", 'Write ">=1.0" or "<1.0".')
]


def _packing(value: object) -> object:
    if str(value).lower() in ("role", "gpu"):
        return str(value).lower()
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        remedy = (
            'Give true, false, "role" for workers that share a host only with their kind, or "gpu" '
            "for prefill and decode on the same GPUs."
        )
        raise BadValueError(f"{describe(value)} does not fit here", remedy) from None


_Packing = Annotated[bool | Literal["role", "gpu"], BeforeValidator(_packing)]


class GroupSpec(WorkerSettings):
    """The identical workers of one role."""

    workers: Annotated[int, whole(1, MAX_WORKERS)] = 1
    parallel: ParallelLayout | None = None
    mtp: Annotated[int, whole(0, MAX_MTP)] | None = None
    image: Image | None = None
    setup: Script | None = None
    wrapper: Argv | None = None
    hosts: Hosts = []


class Condition(Schema):
    """Holds for a group when every key that is given matches."""

    role: Annotated[list[Annotated[Role, one_of(Role, "a role")]], several(Role)] | None = None
    layout: (
        Annotated[list[Annotated[Layout, one_of(Layout, "a layout")]], several(Layout)] | None
    ) = None
    gpu_arch: Annotated[list[GpuArch], several(str)] | None = None
    mode: Annotated[list[_Mode], several(Mode)] | None = None
    mtp: bool | None = None
    engine_version: _VersionBound | None = None


class Case(WorkerSettings):
    when: Condition


class Labels(Schema):
    """What exported results are filed under."""

    hardware: Text = "unknown"
    model: Text = "unknown"
    precision: Text = "unknown"


class Topology(WorkerSettings):
    read_elsewhere = ("variants", "matrix", "interleave")

    name: Name = ""
    description: Text | None = None
    extends: Annotated[list[Text], several(str)] = []
    engine: Annotated[Text, AfterValidator(str.lower)] = "sglang"
    engine_version: Version | None = None
    model: _Model = ""
    # Pydantic keeps the key's own name for itself.
    stated_config: Annotated[ModelConfig | None, Field(alias="model_config")] = None
    image: Image | None = None
    setup: Script | None = None
    wrapper: Argv = ()
    labels: Labels = Labels()
    mode: _Mode | None = None
    prefill: GroupSpec | None = None
    decode: GroupSpec | None = None
    server: GroupSpec | None = None
    frontend: Frontend = FrontendSpec()
    router: RouterSpec = RouterSpec()
    services: Services = {}
    cases: list[Case] = []
    packing: _Packing = False
    slurm: Directives = {}
    waive: Words = []
    observe: bool = True
    sweep: Sweep = Sweep()
    sized_for: SizedFor = SizedFor()
    eval: Eval = Eval()
    startup_timeout: Seconds = 3600
    hang_timeout: Seconds = 600

    @property
    def sizing(self) -> SizedFor:
        """What `concurrency`, `isl` and `osl` stand for in an expression."""
        return self.sized_for.covering(self.sweep)

    def image_of(self, role: str) -> str | None:
        own: GroupSpec | RouterSpec = getattr(self, role)
        return own.image or self.image

    def setup_of(self, role: str) -> str:
        own: GroupSpec | RouterSpec = getattr(self, role)
        return (self.setup if own.setup is None else own.setup) or ""

    def wrapper_of(self, role: Role) -> tuple[str, ...]:
        own: GroupSpec = getattr(self, role)
        return tuple(self.wrapper if own.wrapper is None else own.wrapper)

    @property
    def pinned_hosts(self) -> dict[str, tuple[str, ...]]:
        """Maps each to a key that pins it."""
        blocks = {role: getattr(self, role) for role in ("prefill", "decode", "server", "router")}
        pins: dict[str, tuple[str, ...]] = {
            host: (role, "hosts") for role, block in blocks.items() if block for host in block.hosts
        }
        services = self.services.items()
        return pins | {s.host: ("services", name, "host") for name, s in services if s and s.host}
