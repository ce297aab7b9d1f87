"""What differs between Dynamo's releases, and how to install one."""

import shlex

from orchestrator.spec.schema.topology import FrontendSpec
from orchestrator.spec.schema.values import UNKNOWN_VERSION, version_key

NEWEST = "1.6.1"
_REPOSITORY = "git+https://github.com/ai-dynamo/dynamo"


def release_of(spec: FrontendSpec) -> tuple[int, ...]:
    """Return the topology's Dynamo version as numbers, or the newest known one if it names none."""
    return version_key(NEWEST if spec.version in (None, UNKNOWN_VERSION) else str(spec.version))


def needs_nats(spec: FrontendSpec) -> bool:
    """Return True if Dynamo, in this release and with these settings, needs a NATS server."""
    release = release_of(spec)
    if release < (0, 9) or spec.request_plane == "nats":
        return True
    if spec.event_plane:
        return spec.event_plane == "nats"
    # Before 1.3, events go over NATS by default, unless 1.2 finds its workers in files.
    return release < (1, 2) or (release < (1, 3) and spec.discovery == "etcd")


def install_script(spec: FrontendSpec, python: str) -> str:
    """Return a shell script that installs Dynamo, or "" if the topology does not ask for that."""
    if not (spec.install or spec.commit):
        return ""
    # Images based on Debian mark their Python as the system's, and an old pip ignores the variable.
    pip = f"PIP_BREAK_SYSTEM_PACKAGES=1 {shlex.quote(python)} -m pip install --quiet"
    if spec.commit:
        source = f"{_REPOSITORY}@{spec.commit}"
        return (
            "apt-get update -qq\n"
            "apt-get install -qq -y git libclang-dev protobuf-compiler\n"
            f"RUSTFLAGS='--cfg tokio_unstable' {pip} '{source}#subdirectory=lib/bindings/python'\n"
            f"{pip} {source}"
        )
    # Only NVIDIA's own index has the nightly builds, and all that recent releases depend on.
    pin = "" if spec.version == UNKNOWN_VERSION else f"=={spec.version or NEWEST}"
    return f"{pip} --extra-index-url https://pypi.nvidia.com ai-dynamo{pin} ai-dynamo-runtime{pin}"
