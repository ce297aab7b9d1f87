"""Apptainer. Its containers are ordinary child processes, and see the host's devices."""

import re

from orchestrator.adapters.containers.base import Command, Launch, OwnContainer, bind_option
from orchestrator.spec.plan import Model, Process

# Renamed only when it is whole, so that a pull that was cut short is not taken for an image.
_PULL = (
    'part="$1.$(uname -n).$$"; mkdir -p "${1%/*}" && '
    'apptainer --silent pull "$part" "$2" && mv -f "$part" "$1"'
)


class Apptainer(OwnContainer):
    pulls_at_start = False
    shares_images = True
    env_options = ("--env",)

    def launch(self, process: Process, model: Model | None, deployment_id: str) -> Launch:
        # Without --no-eval, a shell would expand the $ and the quotes in every value.
        argv = ["apptainer", "exec", "--cleanenv", "--no-eval"]
        # --rocm would put the host's ROCm over the image's, and /dev is there without it.
        argv += ["--nv"] if process.gpus and model and self.cluster.is_nvidia else []
        argv += ["--writable-tmpfs"] if self.setup else []
        for mount in self.mounts(model, process):
            argv += ["--mount", bind_option(mount)]
        # The home folder is mounted, and its Python packages would shadow the image's.
        inside = {"PYTHONNOUSERSITE": "1", **process.env}
        env = {f"APPTAINERENV_{name}": value for name, value in inside.items()}
        return Launch(
            (*argv, *self.cluster.container_args, self._path, *self.command(process)),
            env,
            is_client=True,
            is_parent=True,
            copied_env={f"APPTAINERENV_{name}": name for name in process.node_variables},
        )

    def variables_in(self, value: str) -> dict[str, str]:
        """Apptainer takes several at once, with commas between them."""
        variables: dict[str, str] = {}
        for assignment in re.split(r",(?=\w+=)", value):
            variables |= super().variables_in(assignment)
        return variables

    def cluster_remedy(self) -> str:
        if self.image.startswith("/") or self.cluster.image_dir:
            return ""
        return "Set image_dir in the cluster file, to pull into; or give image as a SIF's path."

    def check_access(self) -> Command:
        return ("apptainer", "--version")

    def inspect_image(self) -> Command:
        script = 'test -e "$1" && { apptainer inspect --labels "$1" | grep base.digest; true; }'
        return ("sh", "-c", script, "sh", self._path)

    def pull_image(self, host: str) -> Command | None:
        source = self.image if "://" in self.image else f"docker://{self.image}"
        return None if self.image.startswith("/") else ("sh", "-c", _PULL, "sh", self._path, source)

    @property
    def _path(self) -> str:
        file = re.sub(r"[^\w.-]", "+", self.image)
        return self.image if self.image.startswith("/") else f"{self.cluster.image_dir}/{file}.sif"
