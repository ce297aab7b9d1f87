"""Finds and loads the cluster file."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.files import FileCache
from orchestrator.spec.loading.shorthand import nest_dotted_keys
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.gpus import GPU_PRODUCTS
from orchestrator.spec.schema.validation import describe, validate
from orchestrator.spec.yaml.node import YamlNode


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
    path: Path | None, files: FileCache | None = None, **options: str | None
) -> ClusterFile:
    """`options` are keys from the command line."""
    node = (
        (files or FileCache()).read(path, str(path))
        if path
        else YamlNode({}, "the default cluster")
    )
    node = nest_dotted_keys(node)
    for key, value in options.items():
        if value is not None:
            node = node.overlay(YamlNode({key: YamlNode(value, f"--{key}")}, node.file, node.line))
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
    if spec.gpu and spec.gpu_arch != (arch := GPU_PRODUCTS[spec.gpu].arch):
        message, remedy = f"is {spec.gpu_arch}, and {spec.gpu} is {arch}", "Remove it, or fix gpu."
        raise InputError.of("bad-value", message, remedy, node.origin("gpu_arch"))
    return ClusterFile(_with_paths_from(path.parent, spec) if path else spec, node)


def enclosing_allocation_id() -> str:
    """Return the id of the scheduler's job that this command runs in, or "" outside any job."""
    return os.environ.get("SLURM_JOB_ID", "")


def _in_allocation(spec: Cluster, *, keep_hosts: bool) -> Cluster:
    """Inside a job, the defaults are its nodes and srun."""
    job, nodes = enclosing_allocation_id(), os.environ.get("SLURM_JOB_NODELIST")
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
