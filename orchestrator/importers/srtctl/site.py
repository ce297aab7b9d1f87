"""A site's srtslurm.yaml, which resolves a recipe's aliases and describes the cluster."""

from collections import Counter
from collections.abc import Sequence

from pydantic import Field

from orchestrator.importers.source import Foreign, as_written
from orchestrator.importers.srtctl.recipe import HealthCheck, Size, Variables
from orchestrator.importers.values import Document, present
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.values import Text

CONFIGS = "/configs"
REMAP_ROOT = "container-remap-root"


class Site(Foreign):
    describing = (
        "cluster", "output_dir", "nginx_raise_ulimit", "use_het_jobs",
        "use_exclusive_sbatch_directive",
    )  # fmt: skip

    default_account: Text | None = None
    default_partition: Text | None = None
    default_time_limit: Text | None = None
    default_container: Text | None = None
    default_gpu_type: Text | None = None
    default_sbatch_directives: Variables = Field(default_factory=dict)
    default_health_check: HealthCheck | None = None
    default_mounts: dict[str, str] = Field(default_factory=dict)
    default_bash_preamble: str | None = None
    gpus_per_node: Size | None = None
    network_interface: str | None = None
    use_gpus_per_node_directive: bool = True
    use_segment_sbatch_directive: bool = True
    srtctl_root: Text | None = None
    model_paths: dict[str, Text] = Field(default_factory=dict)
    containers: dict[str, Text] = Field(default_factory=dict)

    @property
    def mounts(self) -> dict[str, str]:
        """Gives the folder on the host for each one in a container."""
        configs = {CONFIGS: f"{self.srtctl_root}{CONFIGS}"} if self.srtctl_root else {}
        return configs | {inside: outside for outside, inside in self.default_mounts.items()}


class SiteFile(Site):
    """A site that the user gave, and for which a cluster file is written."""

    def cluster_file(self, assumed: Sequence[Cluster]) -> Document:
        """If the site does not state its nodes' size, that is what most of the recipes assume."""
        sizes = Counter(cluster.gpus_per_node for cluster in assumed)
        per_node = self.gpus_per_node or max(sizes, key=sizes.__getitem__)
        slurm = present(
            account=self.default_account,
            partition=self.default_partition,
            time=self.default_time_limit,
        )
        slurm |= {"gpus-per-node": per_node} if self.use_gpus_per_node_directive else {}
        slurm |= {"segment": "all"} if self.use_segment_sbatch_directive else {}
        return present(
            transport="slurm",
            container="pyxis",
            # Installing Dynamo, and most set-up scripts, need to be root in the container.
            container_args=[f"--{REMAP_ROOT}"],
            gpus_per_node=per_node,
            gpu_arch=self.default_gpu_type,
            interface=self.network_interface or None,
            mounts=[f"{outside}:{inside}" for inside, outside in self.mounts.items()],
            slurm=slurm | directives(self.default_sbatch_directives),
        )


def directives(given: Variables) -> Document:
    """One with no value is a bare option."""
    return {name: as_written(text) if text else True for name, text in given.items()}
