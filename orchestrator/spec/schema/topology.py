"""The schema of a topology file, which says what to serve, and of the keys that make it a suite."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from orchestrator.spec.schema.cluster import Directives
from orchestrator.spec.schema.gpus import GpuArch
from orchestrator.spec.schema.hostlist import Hosts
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
    ROLES,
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
    whole_number,
)

MAX_WORKERS = 4096
MAX_ROUTERS = 64
MAX_MTP = 16
MAX_NAME_LENGTH = 100

Discovery = Literal["etcd", "file"]
RequestPlane = Literal["tcp", "nats", "http"]
EventPlane = Literal["zmq", "nats"]

_Mode = Annotated[Mode, one_of(Mode, "a mode")]
_Role = Annotated[Role, one_of(Role, "a role")]
_Layout = Annotated[Layout, one_of(Layout, "a layout")]
_Name = Annotated[
    str,
    matching(
        rf"[^\x00-\x1f\x7f]{{1,{MAX_NAME_LENGTH}}}",
        "a name",
        f"Give up to {MAX_NAME_LENGTH} characters on one line.",
    ),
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
_Commit = Annotated[str, matching(r"[\w.][\w./-]{0,99}", "a commit", "Give a hash or a branch.")]
_VersionBound = Annotated[
    str, matching(f"(>=|<) ?{VERSION_PATTERN}", "a version bound", 'Write ">=1.0" or "<1.0".')
]
_ServiceName = Annotated[
    str,
    matching(
        r"(?!(prefill|decode|server|router)\b)[a-z][a-z0-9-]{0,39}",
        "a service's name",
        "Use lower-case letters, digits and hyphens, and not the name of a role.",
    ),
]
_Matrix = dict[str, Annotated[list[Any], Field(min_length=1)]]


def _parse_packing(value: object) -> object:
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


def _expand_frontend_name(value: object) -> object:
    """Accept `frontend: dynamo` as short for `frontend: {type: dynamo}`."""
    return {"type": value} if isinstance(value, str) else value


class GroupSpec(WorkerSettings):
    """A group of identical workers that all have one role: prefill, decode or server."""

    workers: Annotated[int, whole_number(1, MAX_WORKERS)] = 1
    parallel: ParallelLayout | None = None
    mtp: Annotated[int, whole_number(0, MAX_MTP)] | None = None  # The speculative steps.
    image: _Image | None = None
    setup: Script | None = None
    wrapper: Argv | None = None
    hosts: Hosts = []


class FrontendSpec(Schema):
    """The kind of program that receives requests. All keys but `type` apply only to Dynamo."""

    type: Annotated[Text, AfterValidator(lambda name: name.lower().replace("_", "-"))] | None = None
    version: Version | None = None
    install: bool = False  # Install that version with pip before each process starts.
    commit: _Commit | None = None  # Build this commit or branch instead of installing a release.
    discovery: Annotated[Discovery, one_of(Discovery, "a way to find workers")] = "etcd"
    request_plane: Annotated[RequestPlane, one_of(RequestPlane, "a request plane")] = "tcp"
    event_plane: Annotated[EventPlane, one_of(EventPlane, "an event plane")] | None = None


_Frontend = Annotated[FrontendSpec, BeforeValidator(_expand_frontend_name, str | FrontendSpec)]


class RouterSpec(LaunchSettings):
    """How to launch the front end's processes, which route requests to the workers."""

    replicas: Annotated[int, whole_number(1, MAX_ROUTERS)] = 1
    image: _Image | None = None
    setup: Script | None = None
    hosts: Hosts = []
    dedicated: bool = False  # Each replica gets a host that runs no worker.


class ServiceSpec(LaunchSettings):
    """A supporting process, such as a KV store. It needs a `command` unless orch knows its name."""

    command: Command = ()
    port: Port | None = None
    # The service is ready once this HTTP path answers 200. With no path, an open port is enough.
    health: Annotated[str, matching(r"/[!-~]*", "a path", "Write it like /health.")] | None = None
    worker_env: Env = {}  # Variables that every worker gets, such as the service's address.
    config: Config = {}
    image: _Image | None = None
    setup: Script | None = None
    host: Text | None = None
    dedicated: bool = False  # The service runs on a host that runs no worker.


class Condition(Schema):
    """A test on a group of workers, which passes if every key that is given matches the group."""

    role: Annotated[list[_Role], one_or_many(Role)] | None = None
    layout: Annotated[list[_Layout], one_or_many(Layout)] | None = None
    gpu_arch: Annotated[list[GpuArch], one_or_many(str)] | None = None
    mode: Annotated[list[_Mode], one_or_many(Mode)] | None = None
    mtp: bool | None = None
    engine_version: _VersionBound | None = None


class Case(WorkerSettings):
    """Settings that apply only to the groups of workers that match the condition in `when`."""

    when: Condition


class Labels(Schema):
    """The names of the hardware, the model and the precision in exported results."""

    hardware: Text = "unknown"
    model: Text = "unknown"
    precision: Text = "unknown"


class Topology(WorkerSettings):
    """What to serve and how to measure it. A file that extends another may give only some keys."""

    read_elsewhere = ("variants", "matrix", "interleave")

    name: _Name = ""
    description: Text | None = None
    extends: Annotated[list[Text], one_or_many(str)] = []
    engine: Annotated[Text, AfterValidator(str.lower)] = "sglang"
    engine_version: Version | None = None
    model: _Model = ""
    # This holds the model's config.json. Pydantic reserves the attribute name `model_config`.
    stated_config: Annotated[ModelConfig | None, Field(alias="model_config")] = None
    image: _Image | None = None
    setup: Script | None = None  # Shell commands that run before the engine starts.
    wrapper: Argv = ()  # A command, such as numactl, that the engine's command is appended to.
    labels: Labels = Labels()
    mode: _Mode | None = None
    prefill: GroupSpec | None = None
    decode: GroupSpec | None = None
    server: GroupSpec | None = None  # Workers that do both prefill and decode.
    frontend: _Frontend = FrontendSpec()
    router: RouterSpec = RouterSpec()
    services: dict[_ServiceName, ServiceSpec | None] = {}
    cases: list[Case] = []
    # Workers may share hosts: all workers, those of one "role", or prefill and decode on one "gpu".
    packing: Annotated[bool | Literal["role", "gpu"], BeforeValidator(_parse_packing)] = False
    slurm: Directives = {}
    waive: Words = []  # The codes of the rules to skip.
    observe: bool = True  # Sample the servers' metrics and the GPUs during each measurement.
    sweep: Sweep = Sweep()
    sized_for: SizedFor = SizedFor()
    eval: Eval = Eval()
    startup_timeout: Seconds = 3600
    hang_timeout: Seconds = 600

    @property
    def sizing(self) -> SizedFor:
        """The values of `concurrency`, `isl` and `osl` in the topology's expressions.

        Each is the larger of its value under `sized_for` and its highest value in the sweep.
        """
        return self.sized_for.grown_to_fit(self.sweep)

    def image_of(self, role: str) -> str | None:
        """Return the container image of a role or of the router, which defaults to `image`."""
        section: GroupSpec | RouterSpec = getattr(self, role)
        return section.image or self.image

    def setup_of(self, role: str) -> str:
        """Return the set-up script of a role or of the router, which defaults to `setup`."""
        section: GroupSpec | RouterSpec = getattr(self, role)
        script = self.setup if section.setup is None else section.setup
        return script or ""

    def wrapper_of(self, role: Role) -> tuple[str, ...]:
        """Return the words that go before a role's engine command, which default to `wrapper`."""
        group: GroupSpec = getattr(self, role)
        return tuple(self.wrapper if group.wrapper is None else group.wrapper)

    @property
    def pinned_hosts(self) -> dict[str, tuple[str, ...]]:
        """The hosts that the topology asks for by name, each with the key path that names it."""
        pins: dict[str, tuple[str, ...]] = {}
        for role in (*ROLES, "router"):
            if section := getattr(self, role):
                pins |= dict.fromkeys(section.hosts, (role, "hosts"))
        for name, service in self.services.items():
            if service and service.host:
                pins[service.host] = ("services", name, "host")
        return pins


class SuiteKeys(Schema):
    """The keys that turn a topology into a suite, which stands for many topologies."""

    variants: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    matrix: _Matrix = Field(default_factory=dict)  # The values to try for each dotted key.
    interleave: bool = False  # The topologies' repeats take turns, so that drift affects them all.


class VariantKeys(Schema):
    """The keys that describe a suite's variant itself. Its other keys change the topology."""

    name: _Name = ""
    matrix: _Matrix = Field(default_factory=dict)
