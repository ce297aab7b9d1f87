"""Runs the node's own programs: the vendors' tools, and the container runtime."""

from __future__ import annotations

import functools
import os
import subprocess
import threading
import time
from typing import Any, Callable, Dict

Json = Dict[str, Any]

KILL_SECONDS = 60  # releasing a lot of GPU memory is slow


class RefusedError(Exception):
    """Its arguments are a message and a remedy for the user."""


def run(
    argv: list[Any], seconds: float = 60, env: dict[bytes, bytes] | None = None
) -> tuple[int, str]:
    """The exit status, and what it printed: its errors, if it failed."""
    try:
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except OSError as error:
        return 127, f"cannot run {os.fsdecode(argv[0])}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return 124, f"no answer in {seconds:g} s"
    output = (done.stderr or done.stdout) if done.returncode else done.stdout
    return done.returncode, output.decode(errors="replace").strip()


def at_once(calls: dict[str, Callable[[], Any]]) -> Json:
    results: Json = {}
    threads = [
        threading.Thread(target=lambda name=name, call=call: results.update({name: call()}))
        for name, call in calls.items()
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def run_all(commands: dict[str, list[str]]) -> Json:
    return at_once({name: functools.partial(run, argv) for name, argv in commands.items()})


def find_containers(container: Json) -> list[str]:
    status, output = run(container["find"])
    if status:
        raise RefusedError(f"cannot list containers: {output}", "Check the container runtime.")
    return output.split()


def remove_containers(container: Json) -> None:
    deadline = time.monotonic() + KILL_SECONDS
    # The runtime may be removing it already, in which case the command fails and it goes anyway.
    while ids := find_containers(container):
        output = run(container["remove"] + ids)[1]
        if time.monotonic() > deadline:
            raise RefusedError(f"cannot remove container {ids[0]}: {output}", "Remove it by hand.")
        time.sleep(0.1)


def container_pid(container: Json) -> int | None:
    """Returns the pid of the container's first process, or None if it has not started."""
    ids = find_containers(container)
    output = run(container["print_pid"] + ids[:1])[1] if ids else ""
    return (int(output) or None) if output.isdigit() else None
