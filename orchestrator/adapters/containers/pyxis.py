"""Pyxis, SLURM's plugin for Enroot. Each container is a job step of its own."""

import zlib

from orchestrator.adapters.containers import mpi, steps
from orchestrator.adapters.containers.base import SET_UP, Command, Launch, Runtime
from orchestrator.spec.plan import Model, Process

# All that srun has reaches the container, so it gets only what it and Enroot need.
_SRUN_ENV = r"PATH|LD_LIBRARY_PATH|HOME|USER|(SLURM|ENROOT|NVIDIA|MELLANOX|XDG)_.*|(?i:.*_proxy)"
# Pyxis leaves a named container on the node, so those of jobs that have ended are removed first.
_PULL = """
jobs=$(squeue --all --noheader --user="$(id -u)" --format=%A) &&
for name in $(enroot list | grep -x 'pyxis_orch-[0-9a-f]*-job[0-9]*'); do
    echo "$jobs" | grep -qx "${name##*job}" || enroot remove --force "$name"
done
exec "$@"
"""
# The steps of a node share their container, so the first of them sets it up.
_SET_UP_ONCE = (
    f"{{ flock 9 && {{ test -s /.orch-setup || {{ {SET_UP}; echo done >&9; }}; }}; }} "
    '9>>/.orch-setup && exec "$@"'
)


class Pyxis(Runtime):
    shows_processes = False  # they are slurmstepd's children
    pulls_at_start = False  # two steps of one node would both create the container
    keeps_setup = mpi_by_srun = True

    def launch(self, process: Process, model: Model | None, deployment_id: str) -> Launch:
        if process.follows_mpi_leader:
            return Launch(mpi.WAIT, {})
        mounts = [
            f"{m.source}:{m.target}{':ro' if m.is_readonly else ''}"
            for m in self.mounts(model, process)
        ]
        argv = [
            *steps.srun_for(process, self.cluster),
            *self._container(),
            *([f"--container-mounts={','.join(mounts)}"] if mounts else []),
            # The image's own variables win, but for those that are named here.
            f"--container-env={','.join([*process.env, *process.node_variables])}",
            *(["--container-remap-root"] if self.setup else []),  # It may install packages.
            *self.cluster.container_args,
            *steps.inside_step(process),
            *self.command(process),
        ]
        inherited = steps.srun_env(process, [_SRUN_ENV])
        return Launch(tuple(argv), process.env, is_client=True, client_env=inherited)

    def set_up(self) -> Command:
        return ("sh", "-c", _SET_UP_ONCE, self.script)

    def cluster_remedy(self) -> str:
        if self.cluster.hosts and not self.cluster.runs_job_steps:
            return 'Pyxis needs SLURM: set "transport: slurm" in the cluster file.'
        if "," in "".join([*self.cluster.mounts, self.cluster.model_dir or ""]):
            return "Pyxis cannot mount a path that has a comma. Use a link to it."
        return ""

    def check_access(self) -> Command:
        return (
            "sh",
            "-c",
            "srun --help | grep -q container-image || { echo no Pyxis >&2; false; }",
        )

    def pull_image(self, host: str) -> Command:
        return ("sh", "-c", _PULL, "sh", *steps.srun_on(host), *self._container(), "true")

    def _container(self) -> list[str]:
        first, slash, rest = self.image.partition("/")
        has_registry = slash and first and ("." in first or ":" in first) and "#" not in self.image
        contents = zlib.crc32((self.image + self.setup).encode())
        name = f"orch-{contents:08x}-job{self.cluster.slurm_job or 0}"
        return [
            f"--container-image={f'{first}#{rest}' if has_registry else self.image}",
            # A named container is unpacked once in a job, and later steps start at once. Without
            # no_exec, a step would join one that runs, and get none of its own mounts.
            f"--container-name={name}:no_exec",
            "--container-writable",
            "--no-container-mount-home",
            "--no-container-entrypoint",
        ]
