"""The schema of a cluster file, which says where to run."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from orchestrator.spec.schema.gpus import GPU_PRODUCTS, GpuArch, GpuName, find_gpu_product
from orchestrator.spec.schema.hostlist import Hosts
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
_UlimitName = Annotated[str, matching(r"[a-z]+", "a limit's name", "Write it like memlock.")]

# orch sets these options of sbatch itself, so users may not.
OWN_DIRECTIVES = ("nodes", "ntasks", "ntasks-per-node", "output", "open-mode", "wait", "wrap")


def _parse_directives(value: object) -> dict[str, str | bool]:
    """Parse the key `slurm`, a map of sbatch's long options. A list is joined with commas.

    Any well-formed name is accepted, and sbatch is left to refuse one that it does not know.
    """
    if not isinstance(value, dict):
        raise BadValueError(f"{describe(value)} does not fit here", "Give a map: {partition: gpu}.")
    directives: dict[str, str | bool] = {}
    for key, written in value.items():
        name = key.removeprefix("--").replace("_", "-")
        if name in OWN_DIRECTIVES:
            raise BadValueError(f"orch sets {name} itself", "Remove it. The plan gives the nodes.")
        words = written if isinstance(written, list) else [written]
        text = ",".join(str(False if word is None else word) for word in words)
        is_text = all(isinstance(word, str | bool | None) for word in words)
        if not (re.fullmatch(r"[a-z][a-z-]+", name) and is_text and text.isprintable()):
            raise BadValueError(
                f"{describe(key)} with that value is no directive",
                "Write name: value, on one line.",
            )
        directives[name] = {"true": True, "false": False}.get(text.lower(), text)
    return directives


Directives = Annotated[dict[str, Any], parsed_by(_parse_directives, dict[str, Any])]


class Ssh(Schema):
    """How to log in to the hosts. Whatever is not given here comes from the user's ssh_config."""

    user: Annotated[str, matching(r"\w[\w.@\\$-]*", "a user name", "Give a login.")] | None = None
    port: Port | None = None
    identity_file: Text | None = None
    known_hosts: Text | None = None
    config: Text | None = None


class Ports(Schema):
    """The first port of each kind. Processes that share an address take the ports after it."""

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
    """Where to run: the hosts, how to reach them, their GPUs and network, and their containers."""

    hosts: Hosts = []
    transport: Annotated[TransportName, one_of(TransportName, "a supported transport")] = "ssh"
    container: Annotated[RuntimeName, one_of(RuntimeName, "a supported runtime")] | None = None
    gpus_per_node: Annotated[int, whole_number(1, 1024)] = 8
    gpu: GpuName | None = None
    gpu_arch: GpuArch | None = None
    gpu_memory_gib: Annotated[float, Field(ge=1, le=4096)] | None = None
    model_dir: AbsolutePath | None = None  # The nodes' folder that has a folder for each model.
    mounts: list[_Mount] = []
    sudo: bool = False
    privileged: bool | None = None
    devices: list[Text] = []
    ulimits: dict[_UlimitName, Text] = {}
    container_args: list[Text] = []
    image_dir: AbsolutePath | None = None  # The folder that Apptainer pulls images into.
    interface: _Interface | None = None
    rdma_devices: Words = []
    env: Env = {}
    python: Text = "python3"  # The interpreter that has the engine and the router.
    programs: dict[Text, AbsolutePath] = {}  # The nodes' paths of programs such as etcd.
    agent_python: Text | None = None  # The interpreter for orch's agent, outside any container.
    orch_python: Text | None = None  # The interpreter that has orch, on a node that sends traffic.
    work_dir: AbsolutePath = "/tmp"
    ports: Ports = Ports()
    ssh: Ssh = Ssh()
    slurm: Directives = {}
    mpi: Annotated[str, matching(r"\w{1,20}", "an MPI plugin", "Write it like pmix.")] = "pmix"
    slurm_job: Annotated[int, whole_number(1, 1 << 32)] | None = None  # A running job to use.
    slurm_cluster: Text | None = None  # The SLURM cluster of that job, which orch fills in.

    @model_validator(mode="before")
    @classmethod
    def _fill_in_gpu_facts(cls, keys: Any) -> Any:
        """Fill in the GPU's architecture and memory from its product name, unless they are given.

        The product name, such as MI355X, may be written under `gpu` or under `gpu_arch`.
        """
        if not isinstance(keys, dict):
            return keys
        name = find_gpu_product(str(keys.get("gpu") or keys.get("gpu_arch")))
        if not name:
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
        """Return the network interface for a process at this address, or None if it is unknown."""
        return self.interface or ("lo" if address.startswith("127.") else None)

    def without_env(self) -> "Cluster":
        """Return a copy without the key `env`, whose variables may hold secrets."""
        return self.model_copy(update={"env": {}})
