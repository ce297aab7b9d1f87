"""The cluster schema: where to run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from orchestrator.config.hostlist import expand_hosts
from orchestrator.config.node import Node
from orchestrator.config.reader import read_file
from orchestrator.config.schema import Schema, validate
from orchestrator.config.settings import Env
from orchestrator.config.values import (
    AbsolutePath,
    GpuArch,
    Port,
    Text,
    Words,
    matching,
    one_of,
    parsed_by,
    whole,
)
from orchestrator.diagnostics import InputError

TransportName = Literal["ssh", "local"]
RuntimeName = Literal["docker", "none"]

_Mount = Annotated[
    str,
    matching(
        r"/[^:\n]*(:/[^:\n]*)?(:r[ow])?",
        "a mount",
        "Write /on/host, /on/host:/in/container, or either with :ro.",
    ),
]
_Interface = Annotated[
    str, matching(r"\w[\w.@-]{0,14}", "a network interface", "Give one name, such as eth0.")
]


class Ssh(Schema):
    """What is not given here comes from the user's ssh_config."""

    user: Annotated[str, matching(r"\w[\w.@\\$-]*", "a user name", "Give a login.")] | None = None
    port: Port | None = None
    identity_file: Text | None = None
    known_hosts: Text | None = None


class Ports(Schema):
    """The first port of each kind. Processes that share an address count up from it."""

    worker: Port = 8000
    bootstrap: Port = 8998
    rendezvous: Port = 20000
    router: Port = 30000
    router_metrics: Port = 29000


class Cluster(Schema):
    hosts: Annotated[list[str], parsed_by(expand_hosts, str | list[str])] = []
    transport: Annotated[TransportName, one_of(TransportName, "a supported transport")] = "ssh"
    container: Annotated[RuntimeName, one_of(RuntimeName, "a supported runtime")] | None = None
    gpus_per_node: Annotated[int, whole(1, 1024)] = 8
    gpu_arch: GpuArch | None = None
    model_dir: AbsolutePath | None = None
    mounts: list[_Mount] = []
    interface: _Interface | None = None
    rdma_devices: Words = []
    env: Env = {}
    python: Text = "python3"
    agent_python: Text | None = None
    orch_python: Text | None = None
    work_dir: AbsolutePath = "/tmp"
    ports: Ports = Ports()
    ssh: Ssh = Ssh()

    def without_env(self) -> "Cluster":
        return self.model_copy(update={"env": {}})


@dataclass(frozen=True)
class ClusterFile:
    """A cluster with its source. It has no hosts if the user gave neither a file nor --hosts."""

    spec: Cluster
    node: Node


def find_cluster_file(given: Path | None) -> Path | None:
    """`none` stands for no cluster, even where a file would be found."""
    if named := given or os.environ.get("ORCH_CLUSTER"):
        return None if str(named) == "none" else Path(named)
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    candidates = [Path("cluster.yaml"), config / "orch" / "cluster.yaml"]
    return next((path for path in candidates if path.exists()), None)


def load_cluster(path: Path | None, hosts: str | None = None) -> ClusterFile:
    node = read_file(path, str(path)) if path else Node({}, "the default cluster")
    if hosts is not None:
        node = node.overlaid(Node({"hosts": Node(hosts, "--hosts")}, node.file, node.line))
    spec = validate(Cluster, node)
    if path and not spec.hosts:
        remedy = 'Add "hosts: node[01-04]", or pass --hosts.'
        raise InputError.of("missing-key", "is missing", remedy, node.origin("hosts"))
    return ClusterFile(_with_paths_from(path.parent, spec) if path else spec, node)


def _with_paths_from(folder: Path, spec: Cluster) -> Cluster:
    """Anchor the SSH files, so that a later `orch down` finds them from any directory."""
    files = {
        key: os.path.abspath(folder / os.path.expanduser(value))
        for key in ("identity_file", "known_hosts")
        if (value := getattr(spec.ssh, key))
    }
    return spec.model_copy(update={"ssh": spec.ssh.model_copy(update=files)})
