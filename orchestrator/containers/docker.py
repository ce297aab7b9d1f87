"""Docker."""

import csv
import io

from orchestrator.config.cluster import Cluster
from orchestrator.containers.base import MODEL_MOUNT, ContainerCommands, Launch
from orchestrator.plan import Plan, Process

_AMD = (
    "--device=/dev/kfd",
    "--device=/dev/dri",
    "--group-add=video",
    "--cap-add=SYS_PTRACE",
    "--security-opt=seccomp=unconfined",
    "--privileged",
)
_NVIDIA = ("--gpus=all", "--cap-add=IPC_LOCK")
# An image that was built on the node has an id, and no registry's digest.
_DIGEST = "{{if .RepoDigests}}{{index .RepoDigests 0}}{{else}}{{.Id}}{{end}}"
_WORKER = ("--ipc=host", "--shm-size=128g", "--ulimit=memlock=-1", f"--ulimit=stack={64 << 20}")


def run_in_docker(process: Process, plan: Plan, cluster: Cluster, deployment_id: str) -> Launch:
    assert plan.image, "the compiler refuses a container without an image"
    labels = [f"orch.deployment={deployment_id}", f"orch.process={process.name}"]
    argv = ["docker", "run", "--rm", "--init", "--network=host", "--ulimit=nofile=524288"]
    argv += ["--name", f"orch-{deployment_id}-{process.name}"]
    argv += [word for label in labels for word in ("--label", label)]
    if process.gpus:
        argv += _NVIDIA if (cluster.gpu_arch or "").startswith("sm") else _AMD
        argv += _WORKER
        argv += ["--device=/dev/infiniband"] if cluster.rdma_devices else []
    argv += [word for mount in _mounts(plan, cluster) for word in ("--mount", mount)]
    argv += [word for name, value in process.env.items() for word in ("--env", f"{name}={value}")]
    filters = [word for label in labels for word in ("--filter", f"label={label}")]
    commands = ContainerCommands(
        find=("docker", "ps", "--all", "--quiet", *filters),
        print_pid=("docker", "inspect", "--format", "{{.State.Pid}}"),
        remove=("docker", "rm", "--force"),
        print_image_digest=("docker", "image", "inspect", "--format", _DIGEST, plan.image),
    )
    return Launch((*argv, plan.image, *process.argv), {}, commands)


def _mounts(plan: Plan, cluster: Cluster) -> list[str]:
    mounts = [_bind(cluster.model_dir, MODEL_MOUNT)] if cluster.model_dir else []
    if plan.model.host_folder == plan.model.path:
        mounts.append(_bind(plan.model.path, plan.model.path))
    for mount in cluster.mounts:
        paths = [part for part in mount.split(":") if part.startswith("/")]
        mounts.append(_bind(paths[0], paths[-1], readonly=mount.endswith(":ro")))
    return mounts


def _bind(source: str, target: str, readonly: bool = False) -> str:
    # Unlike --volume, --mount refuses a missing source instead of creating it as root.
    fields = ["type=bind", f"source={source}", f"target={target}", *["readonly"] * readonly]
    csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
    return line.getvalue()
