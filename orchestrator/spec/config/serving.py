"""The parts of a topology that are no workers: the front end, its routers, and services."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from orchestrator.spec.config.hostlist import expand_hosts
from orchestrator.spec.config.schema import Schema
from orchestrator.spec.config.settings import Command, Config, Env, LaunchSettings, Script
from orchestrator.spec.config.values import Port, Text, Version, matching, one_of, parsed_by, whole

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
    replicas: Annotated[int, whole(1, MAX_ROUTERS)] = 1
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
