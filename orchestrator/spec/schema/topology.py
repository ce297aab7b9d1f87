"""The schema of a topology file, which says what to serve."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from orchestrator.spec.schema.cluster import Directives
from orchestrator.spec.schema.gpus import GpuArch
from orchestrator.spec.schema.hostlist import expand_hosts
from orchestrator.spec.schema.parallel import ParallelLayout
from orchestrator.spec.schema.settings import (
    Argv,
    Command,
    Config,
    Env,
    LaunchSettings,
    ModelConfig,
    Script,
    WorkerSettings,
)
from orchestrator.spec.schema.sweep import Eval, SizedFor, Sweep
from orchestrator.spec.schema.validation import BadValueError, Schema, describe
from orchestrator.spec.schema.values import (
    VERSION_PATTERN,
    Layout,
    Mode,
    Port,
    Role,
    Seconds,
    Text,
    Version,
    Words,
    matching,
    one_of,
    one_or_many,
    parsed_by,
    whole_number,
)

MAX_ROUTERS = 64

Discovery = Literal["etcd", "file"]
RequestPlane = Literal["tcp", "nats", "http"]
EventPlane = Literal["zmq", "nats"]

Image = Annotated[
    str, matching(r"[\w/][^\x00-\x1f]*", "a container image", "Write it like repository:tag.")
]
Hosts = Annotated[list[str], parsed_by(expand_hosts, str | list[str])]


class FrontendSpec(Schema):
    """Every key but `type` is Dynamo's."""

    type: Annotated[Text, AfterValidator(lambda name: name.lower().replace("_", "-"))] | None = None
    version: Version | None = None
    install: bool = False
    commit: (
        Annotated[str, matching(r"[\w.][\w./-]{0,99}", "a commit", "Give a hash or a branch.")]
        | None
    ) = None
    discovery: Annotated[Discovery, one_of(Discovery, "a way to find workers")] = "etcd"
    request_plane: Annotated[RequestPlane, one_of(RequestPlane, "a request plane")] = "tcp"
    event_plane: Annotated[EventPlane, one_of(EventPlane, "an event plane")] | None = None


Frontend = Annotated[
    FrontendSpec,
    BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v, str | FrontendSpec),
]


class RouterSpec(LaunchSettings):
    replicas: Annotated[int, whole_number(1, MAX_ROUTERS)] = 1
    image: Image | None = None
    setup: Script | None = None
    hosts: Hosts = []
    dedicated: bool = False


class ServiceSpec(LaunchSettings):
    """A service is of a kind that orch knows by its name, or else has a `command`."""

    command: Command = ()
    port: Port | None = None
    health: Annotated[str, matching(r"/[!-~]*", "a path", "Write it like /health.")] | None = None
    worker_env: Env = {}
    config: Config = {}
    image: Image | None = None
    setup: Script | None = None
    host: Text | None = None
    dedicated: bool = False


Services = dict[
    Annotated[
        str,
        matching(
            r"(?!(prefill|decode|server|router)\b)[a-z][a-z0-9-]{0,39}",
            "a service's name",
            "Use lower-case letters, digits and hyphens, and not the name of a role.",
        ),
    ],
    ServiceSpec | None,
]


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

    workers: Annotated[int, whole_number(1, MAX_WORKERS)] = 1
    parallel: ParallelLayout | None = None
    mtp: Annotated[int, whole_number(0, MAX_MTP)] | None = None
    image: Image | None = None
    setup: Script | None = None
    wrapper: Argv | None = None
    hosts: Hosts = []


class Condition(Schema):
    """Holds for a group when every key that is given matches."""

    role: Annotated[list[Annotated[Role, one_of(Role, "a role")]], one_or_many(Role)] | None = None
    layout: (
        Annotated[list[Annotated[Layout, one_of(Layout, "a layout")]], one_or_many(Layout)] | None
    ) = None
    gpu_arch: Annotated[list[GpuArch], one_or_many(str)] | None = None
    mode: Annotated[list[_Mode], one_or_many(Mode)] | None = None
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
    extends: Annotated[list[Text], one_or_many(str)] = []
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
        return self.sized_for.grown_to_fit(self.sweep)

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


_Matrix = dict[str, Annotated[list[Any], Field(min_length=1)]]


class SuiteKeys(Schema):
    variants: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    matrix: _Matrix = Field(default_factory=dict)
    interleave: bool = False


class VariantKeys(Schema):
    name: Name = ""
    matrix: _Matrix = Field(default_factory=dict)
