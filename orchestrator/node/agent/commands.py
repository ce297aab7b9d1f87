"""Runs the node's own programs: the GPU vendors' tools, and the container runtime.

A `container` argument holds the runtime's commands for one container, under the keys "find",
"remove", "print_pid" and "enter". The controller makes them, so the agent knows no runtime.
"""

from __future__ import annotations

import functools
import os
import subprocess
import threading
import time
from typing import Any, Callable, Dict

Json = Dict[str, Any]

# How long a killed process or a removed container may take to go. Freeing GPU memory is slow.
KILL_SECONDS = 60
# These are the exit statuses that `timeout` and the shell use.
TIMED_OUT = 124
CANNOT_RUN = 127


class RefusedError(Exception):
    """A request cannot be carried out. The arguments are a message and a remedy for the user."""


def run(
    argv: list[Any], seconds: float = 60, env: dict[bytes, bytes] | None = None
) -> tuple[int, str]:
    """Run a command, and return its exit status with its stdout, or its stderr if it failed."""
    try:
        result = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except OSError as error:
        return CANNOT_RUN, f"cannot run {os.fsdecode(argv[0])}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return TIMED_OUT, f"no answer in {seconds:g} s"
    output = result.stderr if result.returncode and result.stderr else result.stdout
    return result.returncode, output.decode(errors="replace").strip()


def call_in_parallel(calls: dict[str, Callable[[], Any]]) -> Json:
    """Call each function in a thread of its own, and return the results under the same names."""
    results: Json = {}

    def call(name: str) -> None:
        results[name] = calls[name]()

    threads = [threading.Thread(target=call, args=[name]) for name in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def run_all(commands: dict[str, list[str]]) -> Json:
    """Run named commands side by side, and return each one's exit status and output by its name."""
    return call_in_parallel({name: functools.partial(run, argv) for name, argv in commands.items()})


def find_containers(container: Json) -> list[str]:
    """Return the ids of a server's containers, by running the command in `container["find"]`."""
    status, output = run(container["find"])
    if status:
        raise RefusedError(f"cannot list containers: {output}", "Check the container runtime.")
    return output.split()


def remove_containers(container: Json) -> None:
    """Remove a server's containers with the "find" and "remove" commands given, and wait for it."""
    deadline = time.monotonic() + KILL_SECONDS
    # The runtime may be removing one already, in which case the command fails and it goes anyway.
    while ids := find_containers(container):
        _, output = run(container["remove"] + ids)
        if time.monotonic() > deadline:
            raise RefusedError(f"cannot remove container {ids[0]}: {output}", "Remove it by hand.")
        time.sleep(0.1)


def container_pid(container: Json) -> int | None:
    """Return the pid of the container's first process, or None if that has not started."""
    ids = find_containers(container)
    if not ids:
        return None
    _, output = run([*container["print_pid"], ids[0]])
    pid = int(output) if output.isdigit() else 0
    return pid or None
