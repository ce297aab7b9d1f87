"""The cluster schema: where to run."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from orchestrator.spec.config.files import Files
from orchestrator.spec.config.gpus import PRODUCTS, GpuArch, GpuName, product_in
from orchestrator.spec.config.hostlist import expand_hosts
from orchestrator.spec.config.node import YamlNode
from orchestrator.spec.config.reader import undotted
from orchestrator.spec.config.schema import BadValueError, Schema, describe, validate
from orchestrator.spec.config.settings import Env
from orchestrator.spec.config.values import (
    AbsolutePath,
    Port,
    Text,
    Words,
    matching,
    one_of,
    parsed_by,
    whole,
)
from orchestrator.spec.diagnostics import InputError

TransportName = Literal["ssh", "slurm", "local"]
RuntimeName = Literal["docker", "podman", "apptainer", "pyxis", "none"]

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


_Word = Annotated[str, matching(r"[a-z]+", "a limit's name", "Write it like memlock.")]
OWN_DIRECTIVES = ("nodes", "ntasks", "ntasks-per-node", "output", "open-mode", "wait", "wrap")


def _directives(value: object) -> dict[str, str | bool]:
    """Accepts any long option, and leaves it to sbatch to refuse one that it does not know."""
    if not isinstance(value, dict):
        raise BadValueError(f"{describe(value)} does not fit here", "Give a map: {partition: gpu}.")
    found: dict[str, str | bool] = {}
    for key, given in value.items():
        name, words = (
            key.removeprefix("--").replace("_", "-"),
            given if type(given) is list else [given],
        )
        if name in OWN_DIRECTIVES:
            raise BadValueError(f"orch sets {name} itself", "Remove it. The plan gives the nodes.")
        text = ",".join(str(False if word is None else word) for word in words)
        is_text = all(isinstance(word, str | bool | None) for word in words)
        if not (re.fullmatch(r"[a-z][a-z-]+", name) and is_text and text.isprintable()):
            raise BadValueError(
                f"{describe(key)} with that value is no directive",
                "Write name: value, on one line.",
            )
        found[name] = {"true": True, "false": False}.get(text.lower(), text)
    return found


Directives = Annotated[dict[str, Any], parsed_by(_directives, dict[str, Any])]


class Ssh(Schema):
    """What is not given here comes from the user's ssh_config."""

    user: Annotated[str, matching(r"\w[\w.@\\$-]*", "a user name", "Give a login.")] | None = None
    port: Port | None = None
    identity_file: Text | None = None
    known_hosts: Text | None = None
    config: Text | None = None


class Ports(Schema):
    """The first port of each kind. Processes that share an address count up from it."""

    worker: Port = 8000
    bootstrap: Port = 8998
    rendezvous: Port = 20000
    router: Port = 30000
    router_metrics: Port = 29000
    service: Port = 23000


class Cluster(Schema):
    hosts: Annotated[list[str], parsed_by(expand_hosts, str | list[str])] = []
    transport: Annotated[TransportName, one_of(TransportName, "a supported transport")] = "ssh"
    container: Annotated[RuntimeName, one_of(RuntimeName, "a supported runtime")] | None = None
    gpus_per_node: Annotated[int, whole(1, 1024)] = 8
    gpu: GpuName | None = None
    gpu_arch: GpuArch | None = None
    gpu_memory_gib: Annotated[float, Field(ge=1, le=4096)] | None = None
    model_dir: AbsolutePath | None = None
    mounts: list[_Mount] = []
    sudo: bool = False
    privileged: bool | None = None
    devices: list[Text] = []
    ulimits: dict[_Word, Text] = {}
    container_args: list[Text] = []
    image_dir: AbsolutePath | None = None
    interface: _Interface | None = None
    rdma_devices: Words = []
    env: Env = {}
    python: Text = "python3"
    programs: dict[Text, AbsolutePath] = {}
    agent_python: Text | None = None
    orch_python: Text | None = None
    work_dir: AbsolutePath = "/tmp"
    ports: Ports = Ports()
    ssh: Ssh = Ssh()
    slurm: Directives = {}
    mpi: Annotated[str, matching(r"\w{1,20}", "an MPI plugin", "Write it like pmix.")] = "pmix"
    slurm_job: Annotated[int, whole(1, 1 << 32)] | None = None
    slurm_cluster: Text | None = None  # orch fills in the name of slurm_job's cluster

    @model_validator(mode="before")
    @classmethod
    def _from_the_gpus_name(cls, keys: Any) -> Any:
        """The name may also stand under gpu_arch. What is written beats what it implies."""
        is_map = isinstance(keys, dict)
        if not (name := is_map and product_in(str(keys.get("gpu") or keys.get("gpu_arch")))):
            return keys
        arch, memory = PRODUCTS[name]
        implied = {"gpu": name, "gpu_arch": arch, "gpu_memory_gib": memory}
        return keys | {key: value for key, value in implied.items() if keys.get(key) is None}

    @property
    def is_nvidia(self) -> bool:
        return (self.gpu_arch or "").startswith("sm")

    def interface_for(self, address: str) -> str | None:
        """Returns the interface that a process at this address uses, if that is known."""
        return self.interface or ("lo" if address.startswith("127.") else None)

    def without_env(self) -> "Cluster":
        return self.model_copy(update={"env": {}})


@dataclass(frozen=True)
class ClusterFile:
    """A cluster with its source. It has no hosts if the user gave neither a file nor --hosts."""

    spec: Cluster
    node: YamlNode

    def on(self, hosts: list[str]) -> "ClusterFile":
        return ClusterFile(self.spec.model_copy(update={"hosts": hosts}), self.node)

    def for_a_new_job(self, *, keep_hosts: bool) -> "ClusterFile":
        """Returns the cluster for a new job, without any SSH hosts or an enclosing job's."""
        spec = self.spec
        keep_hosts = keep_hosts or (spec.transport == "slurm" and not spec.slurm_job)
        changes = {
            "transport": "slurm",
            "slurm_job": None,
            "hosts": spec.hosts if keep_hosts else [],
        }
        return ClusterFile(spec.model_copy(update=changes), self.node)


def find_cluster_file(given: Path | None) -> Path | None:
    """`none` stands for no cluster, even where a file would be found."""
    if named := given or os.environ.get("ORCH_CLUSTER"):
        return None if str(named) == "none" else Path(named)
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    candidates = [Path("cluster.yaml"), config / "orch" / "cluster.yaml"]
    return next((path for path in candidates if os.path.exists(path)), None)


def load_cluster(
    path: Path | None, files: Files | None = None, **options: str | None
) -> ClusterFile:
    """`options` are keys from the command line."""
    node = (files or Files()).read(path, str(path)) if path else YamlNode({}, "the default cluster")
    node = undotted(node)
    for key, value in options.items():
        if value is not None:
            node = node.overlaid(YamlNode({key: YamlNode(value, f"--{key}")}, node.file, node.line))
    spec = _in_allocation(validate(Cluster, node), keep_hosts=bool(options.get("hosts")))
    if path and not (
        spec.hosts or spec.transport == "slurm" or node.has("slurm") or shutil.which("sbatch")
    ):
        remedy = 'Add "hosts: node[01-04]", or pass --hosts.'
        raise InputError.of("missing-key", "is missing", remedy, node.origin("hosts"))
    # The schema accepts any name, so that the records of earlier releases can be read.
    if spec.gpu_arch and not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm\d{2,3}", spec.gpu_arch):
        message = f"{describe(spec.gpu_arch)} is not a GPU architecture, so its vendor is unknown"
        remedy = "Write it like gfx950 or sm90, or remove it to have it detected."
        raise InputError.of("bad-value", message, remedy, node.origin("gpu_arch"))
    if spec.gpu and spec.gpu_arch != (arch := PRODUCTS[spec.gpu].arch):
        message, remedy = f"is {spec.gpu_arch}, and {spec.gpu} is {arch}", "Remove it, or fix gpu."
        raise InputError.of("bad-value", message, remedy, node.origin("gpu_arch"))
    return ClusterFile(_with_paths_from(path.parent, spec) if path else spec, node)


def _in_allocation(spec: Cluster, *, keep_hosts: bool) -> Cluster:
    """Inside a job, the defaults are its nodes and srun."""
    job, nodes = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_JOB_NODELIST")
    if not (job.isdecimal() and nodes) or spec.slurm_job:
        return spec
    allocated = validate(
        Cluster, YamlNode({"hosts": YamlNode(nodes, "$SLURM_JOB_NODELIST")}, "")
    ).hosts
    if spec.transport != "slurm" and "transport" in spec.model_fields_set:
        return spec.model_copy(update={"hosts": spec.hosts or allocated})
    # A file may list every node of the cluster, of which the job has only some.
    keep_hosts = keep_hosts or set(spec.hosts) == set(allocated)
    hosts = spec.hosts if keep_hosts else allocated
    return spec.model_copy(update={"transport": "slurm", "slurm_job": int(job), "hosts": hosts})


def _with_paths_from(folder: Path, spec: Cluster) -> Cluster:
    """Anchor the SSH files, so that a later `orch down` finds them from any directory."""
    files = {
        key: os.path.abspath(folder / os.path.expanduser(value))
        for key in ("identity_file", "known_hosts", "config")
        if (value := getattr(spec.ssh, key))
    }
    return spec.model_copy(update={"ssh": spec.ssh.model_copy(update=files)})
