"""The parent process of one server. It outlives the controller's connection.

A supervisor keeps the server's log and its record.json, which has the identities of the
"supervisor" and of the server's "main" process, the times at which the server "started" and
"ended", and its "exit_status".
"""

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

from orchestrator.node.agent.commands import CANNOT_RUN, Json, RefusedError, remove_containers
from orchestrator.node.agent.folders import write_atomically
from orchestrator.node.agent.processes import (
    MARKER,
    identity,
    process_table,
    send_signal,
    with_descendants,
)

# A server inherits only these variables, so that a stray `export` cannot change a launch.
INHERITED = {"PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"}
INHERITED |= {"HF_HOME", "HF_TOKEN", "HF_ENDPOINT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}
# In a SLURM step it also inherits these, with which SLURM gives the step its GPUs.
SLURM_GPUS = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}

PR_SET_CHILD_SUBREAPER = 36
_RECORD = "record.json"


def main() -> None:
    supervise(Path(sys.argv[1]), in_foreground="--foreground" in sys.argv)


def read_record(folder: Path) -> Json:
    """Return the record that a supervisor keeps in a server's folder, or {} if there is none."""
    try:
        return dict(json.loads((folder / _RECORD).read_text()))
    except (OSError, ValueError):
        return {}


def supervise(folder: Path, in_foreground: bool) -> None:
    """Run the server that the JSON on stdin describes, and kill what it leaves behind at its end.

    Its log, its pid and its exit status go into `folder`. Without `in_foreground`, this is done by
    a forked child.
    """
    import ctypes  # This import is slow, and every connection to the agent loads this module.

    launch = json.load(sys.stdin)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, sys.stderr.fileno())
    if not in_foreground and os.fork():
        return
    # Engines' children leave the process group, and some launchers exit early. As a subreaper
    # this process stays the ancestor of them all.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (hard, hard))
    # SLURM sends SIGTERM when a job is cancelled, and the clean-up below must still run.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    record = {"supervisor": identity(os.getpid()), "started": time.time()}
    # Without SPT_NOENV, setproctitle overwrites the marker.
    launch["env"].update({MARKER: "/".join(folder.parts[-2:]), "SPT_NOENV": "1"})
    status = CANNOT_RUN
    try:
        argv, env = command_of(launch)
        server = subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=log, start_new_session=True
        )
        record["main"] = identity(server.pid)
        write_atomically(folder / _RECORD, json.dumps(record))
        os.dup2(log, sys.stdout.fileno())  # The `start` request waits for the old stdout to close.
        status = _wait_for_exit(server.pid, launch["may_detach"])
    except OSError as error:
        with contextlib.suppress(OSError):  # The disk may be full.
            print(f"cannot run {launch['argv'][0]}: {error.strerror}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        status = -signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        record.update(exit_status=status, ended=time.time())
        with contextlib.suppress(OSError):
            write_atomically(folder / _RECORD, json.dumps(record))
        if launch["container"]:
            with contextlib.suppress(RefusedError):  # The `stop` request tries again, and reports.
                remove_containers(launch["container"])
        _kill_descendants()


def command_of(launch: Json) -> tuple[list[bytes], dict[bytes, bytes]]:
    """Return a server's argv and whole environment, from the JSON that says how to start it.

    The environment includes the few variables that the server inherits from this process.
    """
    if launch["is_client"]:
        # The command is a container runtime's client, which needs variables of its own.
        pattern = launch["client_env"]
        inherited = {}
    else:
        pattern = "|".join(INHERITED | SLURM_GPUS if "SLURM_STEP_ID" in os.environ else INHERITED)
        inherited = _name_for_unknown_user()
    for name, value in os.environ.items():
        if re.fullmatch(pattern, name):
            inherited[name] = value
    for name, source in launch.get("copied_env", {}).items():
        if source in os.environ:
            inherited[name] = os.environ[source]
    env = {os.fsencode(name): os.fsencode(value) for name, value in inherited.items()}
    env.update((name.encode(), value.encode()) for name, value in launch["env"].items())
    return [word.encode() for word in launch["argv"]], env


def _name_for_unknown_user() -> dict[str, str]:
    """Return a USER variable if /etc/passwd lacks this uid, since PyTorch fails without a name."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return {"USER": str(os.getuid())}
    return {}


def _wait_for_exit(main_pid: int, may_detach: bool) -> int:
    """Wait for the server to end, and return its exit status, which is negative for a signal.

    With `may_detach`, a main process that exits with 0 may have left a child serving. The wait then
    goes on until a descendant fails or none is left.
    """
    pid, status = os.wait()
    while pid != main_pid:
        pid, status = os.wait()
    with contextlib.suppress(ChildProcessError):
        while may_detach and status == 0:
            _, status = os.wait()
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _kill_descendants() -> None:
    """Kill all that the server has left running, which would otherwise keep holding its GPUs."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in with_descendants({os.getpid()}, process_table()):
                if process.pid != os.getpid():
                    send_signal(process, signal.SIGKILL)
            os.wait()
