"""The shape of a recipe, which is that of srtctl 2.x with its services keyed by name."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.importers.source import Foreign
from orchestrator.spec.schema.topology import MAX_WORKERS, EventPlane, RequestPlane
from orchestrator.spec.schema.values import Concurrencies, Port, Text, one_of, whole_number

EngineName = Literal["sglang", "vllm", "trtllm", "mocker"]
RoleName = Literal["prefill", "decode", "agg"]
FrontendName = Literal["dynamo", "sglang-router", "vllm-router", "sglang", "vllm", "trtllm_serve"]

_Count = Annotated[int, whole_number(0, MAX_WORKERS)]
Size = Annotated[int, whole_number(1, 1024)]
_Number = Annotated[int, whole_number(0, 1 << 32)]
Variables = dict[str, str | None]


class Model(Foreign):
    path: Text
    container: Text | None = None
    precision: Text = "unknown"


class Resources(Foreign):
    gpu_type: Text | None = None
    gpus_per_node: Size | None = None
    spread_workers: bool = False
    het_jobs: bool = False


class Engine(Foreign):
    describing = ("gpu_type", "set_cuda_visible_devices")

    type: Annotated[EngineName, one_of(EngineName, "an engine that can be imported")] = "sglang"
    connector: str = "nixl"
    dp_launch_mode: Literal["per_node", "per_gpu"] = "per_node"
    allow_prefill_decode_colocation: bool = False
    allow_prefill_decode_colocation_across_nodes: bool = False
    publish_events_and_metrics: bool = False
    numa_memory_bind: bool | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _null_is_no_connector(cls, data: Any, read: Callable[[Any], Self]) -> Self:
        """Every other null stands for the default."""
        is_off = isinstance(data, dict) and data.get("connector", "") is None
        return read(data | {"connector": "none"} if is_off else data)


_Engine = Annotated[Engine, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)]


class Role(Foreign):
    # With 0, decode shares the nodes of prefill.
    nodes: Annotated[_Count, BeforeValidator(lambda v: 0 if v == "colocate" else v)] | None = None
    workers: _Count = 0
    gpus: Size | None = None
    env: Variables = Field(default_factory=dict)
    args: dict[str, Any] = Field(default_factory=dict)
    extra_args: list[str] = Field(default_factory=list)
    kv_events: bool | dict[str, Any] = False
    container: Text | None = None
    engine: _Engine | None = None


class Placement(Foreign):
    node: Text = "head"


class Frontend(Foreign):
    describing = (
        "nginx_container", "nginx_raise_ulimit", "nginx_keepalive_timeout",
        "nginx_session_affinity_header",
    )  # fmt: skip

    type: Annotated[FrontendName, one_of(FrontendName, "a front end that can be imported")] = (
        "dynamo"
    )
    enable_multiple_frontends: bool = True
    num_additional_frontends: _Count = 9
    nginx_session_affinity: bool = False
    args: dict[str, Any] = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict)
    container_image: Text | None = None
    placement: Placement = Placement()


class DynamoSource(Foreign):
    pypi: Text | None = None
    wheel: Text | None = None
    git: Text | None = None
    rev: Text | None = None


class Dynamo(Foreign):
    install: bool = True
    top_of_tree: bool = False
    source: DynamoSource = DynamoSource()
    request_plane: Annotated[RequestPlane, one_of(RequestPlane, "a request plane")] = "tcp"
    event_plane: Annotated[EventPlane, one_of(EventPlane, "an event plane")] | None = None


class ServiceOptions(Foreign):
    max_payload_mb: Size | None = None
    store_config: dict[str, Any] = Field(default_factory=dict)


class Readiness(Foreign):
    describing = ("timeout_seconds", "interval_seconds")

    port: Port | None = None


class Service(Foreign):
    describing = ("name",)

    type: Text = "generic"
    enabled: bool = True
    command: list[str] = Field(default_factory=list)
    args: list[str] = Field(default_factory=list)
    container: Text | None = None
    env: Variables = Field(default_factory=dict)
    worker_env: Variables = Field(default_factory=dict)  # Only the 1.x Mooncake store has these.
    preamble: str | None = None
    options: ServiceOptions = ServiceOptions()
    placement: Placement = Placement()
    readiness: Readiness = Readiness()
    start: Text = "after_frontend"


class Benchmark(Foreign):
    """Which of its other keys count depends on its type, so `benchmark.py` reports them."""

    type: Text = "manual"
    isl: _Number | None = None
    osl: _Number | None = None
    concurrencies: Concurrencies = Field(default_factory=list)
    req_rate: Annotated[float, Field(allow_inf_nan=True)] | None = None
    random_range_ratio: float | None = None
    num_prompts_mult: _Number | None = None
    num_warmup_mult: _Number | None = None
    use_chat_template: bool = True
    custom_tokenizer: Text | None = None
    dataset_name: Text = "random"
    num_examples: _Number | None = None
    max_tokens: _Number | None = None
    trace_file: Text | None = None
    ttft_threshold_ms: _Number = 2000
    itl_threshold_ms: _Number = 25
    placement: Placement = Placement()


class Slurm(Foreign):
    account: Text | None = None
    partition: Text | None = None
    time_limit: Text | None = None


class HealthCheck(Foreign):
    max_attempts: _Number = 180
    interval_seconds: _Number = 10


class IdentityModel(Foreign):
    describing = ("revision",)

    repo: Text | None = None


class IdentityContainer(Foreign):
    image: Text | None = None


class Identity(Foreign):
    """What the author says that the aliases stand for."""

    model: IdentityModel = IdentityModel()
    container: IdentityContainer = IdentityContainer()
    frameworks: dict[str, str] = Field(default_factory=dict)


class Recipe(Foreign):
    describing = ("schema", "output", "enable_config_dump", "benchmark")

    name: Text | None = None
    model: Model
    resources: Resources = Resources()
    engine: _Engine | None = None
    roles: dict[Annotated[RoleName, one_of(RoleName, "a role")], Role] = Field(default_factory=dict)
    frontend: Frontend = Frontend()
    dynamo: Dynamo = Dynamo()
    services: dict[str, Service] = Field(default_factory=dict)
    environment: Variables = Field(default_factory=dict)
    setup_script: Text | None = None
    health_check: HealthCheck = HealthCheck()
    identity: Identity = Identity()
    slurm: Slurm = Slurm()
    sbatch_directives: Variables = Field(default_factory=dict)
    srun_options: Variables = Field(default_factory=dict)
    container_mounts: dict[str, str] = Field(default_factory=dict)
    extra_mount: list[str] = Field(default_factory=list)
    profiling: dict[str, Any] = Field(default_factory=dict)
    observability: dict[str, Any] = Field(default_factory=dict)
    telemetry: dict[str, Any] = Field(default_factory=dict)
