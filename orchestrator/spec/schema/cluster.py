"""The cluster schema: where to run."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from orchestrator.spec.schema.gpus import GPU_PRODUCTS, GpuArch, GpuName, find_gpu_product
from orchestrator.spec.schema.hostlist import expand_hosts
from orchestrator.spec.schema.settings import Env
from orchestrator.spec.schema.validation import BadValueError, Schema, describe
from orchestrator.spec.schema.values import (
    AbsolutePath,
    Port,
    Text,
    Words,
    matching,
    one_of,
    parsed_by,
    whole_number,
)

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


# A deployment can be found and stopped with these keys alone.
_ACCESS_KEYS = (
    "hosts",
    "transport",
    "ssh",
    "agent_python",
    "work_dir",
    "slurm_job",
    "slurm_cluster",
)


class Cluster(Schema):
    hosts: Annotated[list[str], parsed_by(expand_hosts, str | list[str])] = []
    transport: Annotated[TransportName, one_of(TransportName, "a supported transport")] = "ssh"
    container: Annotated[RuntimeName, one_of(RuntimeName, "a supported runtime")] | None = None
    gpus_per_node: Annotated[int, whole_number(1, 1024)] = 8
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
    slurm_job: Annotated[int, whole_number(1, 1 << 32)] | None = None
    slurm_cluster: Text | None = None  # orch fills in the name of slurm_job's cluster

    @model_validator(mode="before")
    @classmethod
    def _from_the_gpus_name(cls, keys: Any) -> Any:
        """The name may also stand under gpu_arch. What is written beats what it implies."""
        is_map = isinstance(keys, dict)
        if not (name := is_map and find_gpu_product(str(keys.get("gpu") or keys.get("gpu_arch")))):
            return keys
        arch, memory = GPU_PRODUCTS[name]
        implied = {"gpu": name, "gpu_arch": arch, "gpu_memory_gib": memory}
        return keys | {key: value for key, value in implied.items() if keys.get(key) is None}

    @property
    def is_nvidia(self) -> bool:
        return (self.gpu_arch or "").startswith("sm")

    @property
    def allocation_id(self) -> str:
        """The id of the scheduler's job that holds the hosts, or "" if no job holds them."""
        return str(self.slurm_job or "")

    @property
    def allocation_keys(self) -> set[str]:
        """The keys whose values hold only in this job, and would be wrong for a later run."""
        return {"slurm_job", "slurm_cluster", "hosts", "work_dir"} if self.allocation_id else set()

    @property
    def runs_job_steps(self) -> bool:
        """Whether commands run on the hosts as steps of a scheduler's job, which can start MPI."""
        return self.transport == "slurm"

    def access_only(self) -> "Cluster":
        """Return a cluster with only the keys that say how to reach the hosts."""
        return Cluster().model_copy(update={key: getattr(self, key) for key in _ACCESS_KEYS})

    def interface_for(self, address: str) -> str | None:
        """Returns the interface that a process at this address uses, if that is known."""
        return self.interface or ("lo" if address.startswith("127.") else None)

    def without_env(self) -> "Cluster":
        return self.model_copy(update={"env": {}})
