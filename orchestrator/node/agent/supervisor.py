"""The parent of one server. It outlives the controller's connection, and keeps the exit status."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from orchestrator.node.agent.commands import Json, RefusedError, remove_containers
from orchestrator.node.agent.folders import write_atomically
from orchestrator.node.agent.processes import (
    MARKER,
    identity,
    process_table,
    send,
    with_descendants,
)

# A server inherits only these, so that a stray `export` cannot change a launch.
INHERITED = {"PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"}
INHERITED |= {"HF_HOME", "HF_TOKEN", "HF_ENDPOINT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}
SLURM_GPUS = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}

PR_SET_CHILD_SUBREAPER = 36


def read_record(folder: Path) -> Json:
    try:
        return dict(json.loads((folder / "record.json").read_text()))
    except (OSError, ValueError):
        return {}


def supervise(folder: Path, in_foreground: bool) -> None:
    import ctypes  # slow imports are put off, because every connection runs this file

    launch = json.load(sys.stdin)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, sys.stderr.fileno())
    if not in_foreground and os.fork():
        return
    # Engines' children leave the process group, and some launchers exit early. As a subreaper
    # this process stays the ancestor of them all.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as when a job is cancelled
    record = {"supervisor": identity(os.getpid()), "started": time.time()}
    # Without SPT_NOENV, setproctitle overwrites the marker.
    launch["env"].update({MARKER: "/".join(folder.parts[-2:]), "SPT_NOENV": "1"})
    status = 127
    try:
        argv, env = command_of(launch)
        server = subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=log, start_new_session=True
        )
        record["main"] = identity(server.pid)
        write_atomically(folder / "record.json", json.dumps(record))
        os.dup2(log, sys.stdout.fileno())  # `start` waits for this pipe to close
        status = wait_for(server.pid, launch["may_detach"])
    except OSError as error:
        with contextlib.suppress(OSError):  # the disk may be full
            print(f"cannot run {launch['argv'][0]}: {error.strerror}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        status = -signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        record.update(exit_status=status, ended=time.time())
        with contextlib.suppress(OSError):
            write_atomically(folder / "record.json", json.dumps(record))
        if launch["container"]:
            with contextlib.suppress(RefusedError):  # `stop` tries again, and reports it
                remove_containers(launch["container"])
        kill_descendants()


def command_of(launch: Json) -> tuple[list[bytes], dict[bytes, bytes]]:
    keep = INHERITED | (SLURM_GPUS if "SLURM_STEP_ID" in os.environ else set())
    pattern = launch["client_env"] if launch["is_client"] else "|".join(keep)
    inherited = {k: v for k, v in os.environ.items() if re.fullmatch(pattern, k)}
    if not launch["is_client"]:
        inherited = {**stand_in_account(), **inherited}
    copied = launch.get("copied_env", {})
    inherited.update((k, os.environ[v]) for k, v in copied.items() if v in os.environ)
    env = {os.fsencode(name): os.fsencode(value) for name, value in inherited.items()}
    env.update((name.encode(), value.encode()) for name, value in launch["env"].items())
    return [word.encode() for word in launch["argv"]], env


def stand_in_account() -> dict[str, str]:
    """Names a uid that has no entry in /etc/passwd, since PyTorch fails on a user with no name."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return {"USER": str(os.getuid())}
    return {}


def wait_for(main: int, may_detach: bool) -> int:
    """The main process's exit status, negative for a signal."""
    pid, status = os.wait()
    while pid != main:
        pid, status = os.wait()
    with contextlib.suppress(ChildProcessError):
        while may_detach and status == 0:
            status = os.wait()[1]
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def kill_descendants() -> None:
    """What a dead server leaves behind would hold its GPUs."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for entry in with_descendants({os.getpid()}, process_table()):
                if entry.pid != os.getpid():
                    send(entry, signal.SIGKILL)
            os.wait()


def main() -> None:
    supervise(Path(sys.argv[1]), in_foreground="--foreground" in sys.argv)
