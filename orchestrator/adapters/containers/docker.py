"""Docker, and Podman, which takes nearly the same commands."""

import re

from orchestrator.adapters.containers.base import (
    Command,
    ContainerCommands,
    Launch,
    OwnContainer,
    bind_option,
)
from orchestrator.spec.plan import Model, Process
from orchestrator.spec.secrets.recognition import is_secret

_ULIMITS = {"memlock": "-1", "stack": str(64 << 20), "nofile": "524288"}
# In the client's own environment these would change the client, and sudo would drop some.
_READ_BY_THE_CLIENT = re.compile(
    r"PATH|HOME|TMPDIR|(LD|XDG|DOCKER|CONTAINERS?)_.*|PYTHON(PATH|HOME)"
)
# An image that was built on the node has an id, and no registry's digest.
_DIGEST = "{{if .RepoDigests}}{{index .RepoDigests 0}}{{else}}{{.Id}}{{end}}"


class Docker(OwnContainer):
    sets_limits = True
    is_run_by_root = True
    env_options = ("--env", "-e")
    program = "docker"
    nvidia_option = "--gpus=all"

    def launch(self, process: Process, model: Model | None, deployment_id: str) -> Launch:
        labels = [f"orch.deployment={deployment_id}", f"orch.process={process.name}"]
        # A secret goes by name, from the client's environment, since anyone can read a command.
        secrets = {k: v for k, v in process.env.items() if _goes_by_name(process, k)}
        variables = [k if k in secrets else f"{k}={v}" for k, v in process.env.items()]
        by_name = [*secrets, *process.node_variables]
        argv = [
            *self._command("run", "--rm", "--init", "--network=host", keep=by_name),
            *("--name", f"orch-{deployment_id}-{process.name}"),
            *_repeated("--label", labels),
            *_repeated("--ulimit", [f"{name}={value}" for name, value in self._ulimits().items()]),
            *(self._worker_options() if process.gpus and model else ()),
            *_repeated("--mount", list(map(bind_option, self.mounts(model, process)))),
            *_repeated("--env", [*variables, *process.node_variables]),
            *(["--entrypoint="] if process.skips_entrypoint else []),
            *self.cluster.container_args,
        ]
        filters = _repeated("--filter", [f"label={label}" for label in labels])
        commands = ContainerCommands(
            find=self._command("ps", "--all", "--quiet", *filters),
            print_pid=self._command("inspect", "--format", "{{.State.Pid}}"),
            remove=self._command("rm", "--force"),
            enter=self._command("exec"),
        )
        argv += [self._image(), *self.command(process)]
        return Launch(tuple(argv), secrets, commands, is_client=True)

    def check_access(self) -> Command:
        return self._command("ps", "--quiet", "--filter", "label=orch.deployment")

    def inspect_image(self) -> Command:
        return self._command("image", "inspect", "--format", _DIGEST, self._image())

    def pull_image(self, host: str) -> Command:
        return self._command("pull", "--quiet", self._image())

    def _command(self, *words: str, keep: list[str] | None = None) -> Command:
        sudo = ["sudo", "-n", *([f"--preserve-env={','.join(keep)}"] if keep else [])]
        return (*(sudo if self.cluster.sudo else []), self.program, *words)

    def _image(self) -> str:
        return self.image

    def _ulimits(self) -> dict[str, str]:
        return _ULIMITS | self.cluster.ulimits

    def _worker_options(self) -> list[str]:
        cluster = self.cluster
        if cluster.is_nvidia:
            options, devices = [self.nvidia_option, "--cap-add=IPC_LOCK"], []
        else:
            options = [
                "--group-add=video",
                "--cap-add=SYS_PTRACE",
                "--security-opt=seccomp=unconfined",
            ]
            devices = ["/dev/kfd", "/dev/dri"]
        devices += ["/dev/infiniband"] if cluster.rdma_devices else []
        is_privileged = not cluster.is_nvidia if cluster.privileged is None else cluster.privileged
        return [
            *options,
            *(f"--device={device}" for device in cluster.devices or devices),
            *(["--privileged"] if is_privileged else []),
            *self._memory_options(),
        ]

    def _memory_options(self) -> list[str]:
        return ["--ipc=host", "--shm-size=128g"]


class Podman(Docker):
    program = "podman"
    nvidia_option = "--device=nvidia.com/gpu=all"

    @property
    def sets_limits(self) -> bool:  # type: ignore[override]
        return self.cluster.sudo

    @property
    def is_run_by_root(self) -> bool:  # type: ignore[override]
        return self.cluster.sudo

    def _image(self) -> str:
        """Given a short name, Podman would ask which registry is meant."""
        first, slash, _ = self.image.partition("/")
        has_registry = slash and ("." in first or ":" in first or first == "localhost")
        return self.image if has_registry else f"docker.io/{self.image}"

    def _ulimits(self) -> dict[str, str]:
        # Without root it cannot raise a limit, and a container gets the user's own.
        return super()._ulimits() if self.cluster.sudo else self.cluster.ulimits

    def _worker_options(self) -> list[str]:
        # Without root, the user's own membership of video and render is what opens the devices.
        keep = "--group-add=video" if self.cluster.sudo else "--group-add=keep-groups"
        options = [keep if o == "--group-add=video" else o for o in super()._worker_options()]
        # Its default of 2048 threads is too few for a worker. This is Linux's highest limit, since
        # some releases refuse -1 and others take it for 1.
        return [*options, "--pids-limit=4194304"]

    def _memory_options(self) -> list[str]:
        return ["--ipc=host"]  # it refuses a size for the host's shared memory


def _goes_by_name(process: Process, name: str) -> bool:
    is_from_env = name in process.secret_variables and not _READ_BY_THE_CLIENT.fullmatch(name)
    return is_from_env or is_secret(name, process.env[name])


def _repeated(option: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (option, value)]
