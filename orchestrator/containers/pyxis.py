"""Pyxis, SLURM's plugin for Enroot. Each container is a job step of its own."""

import zlib

from orchestrator.containers.base import Command, Launch, Runtime
from orchestrator.plan import Model, Process


class Pyxis(Runtime):
    shows_processes = False  # they are slurmstepd's children

    def launch(self, process: Process, model: Model | None, deployment_id: str) -> Launch:
        mounts = [
            f"{m.source}:{m.target}{':ro' if m.is_readonly else ''}" for m in self.mounts(model)
        ]
        argv = [
            *self._step(process.host),
            *([f"--container-mounts={','.join(mounts)}"] if mounts else []),
            # The image's own variables win, but for those that are named here.
            f"--container-env={','.join(process.env)}",
            *self.cluster.container_args,
        ]
        return Launch((*argv, *process.argv), process.env, is_client=True)

    def unsuitable(self) -> str:
        if self.cluster.transport != "slurm" and self.cluster.hosts:
            return 'Pyxis needs SLURM: set "transport: slurm" in the cluster file.'
        if any("," in mount.source + mount.target for mount in self.mounts(None)):
            return "Pyxis cannot mount a path that has a comma. Use a link to it."
        return ""

    def check_access(self) -> Command:
        return (
            "sh",
            "-c",
            "srun --help | grep -q container-image || { echo no Pyxis >&2; false; }",
        )

    def pull_image(self, host: str) -> Command:
        return (*self._step(host), "true")

    def _step(self, host: str) -> list[str]:
        first, slash, rest = self.image.partition("/")
        has_registry = slash and first and ("." in first or ":" in first) and "#" not in self.image
        return [
            *("srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--mpi=none"),
            f"--container-image={f'{first}#{rest}' if has_registry else self.image}",
            # A named container is unpacked once, and later steps start at once.
            f"--container-name=orch-{zlib.crc32(self.image.encode()):08x}",
            "--container-writable",
            "--no-container-mount-home",
        ]
