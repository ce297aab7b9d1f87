"""Answers the controller, one JSON request to a line."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import queue
import resource
import select
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable

from orchestrator.agent import REPLY_PREFIX
from orchestrator.agent.commands import (
    KILL_SECONDS,
    Json,
    RefusedError,
    container_pid,
    remove_containers,
    run,
    run_all,
)
from orchestrator.agent.inspection import (
    facts,
    fetch,
    is_busy,
    model_files,
    own_address,
    rdma_devices,
    unreached,
)
from orchestrator.agent.processes import (
    MARKER,
    Entry,
    boot_id,
    is_alive,
    is_file_system,
    listeners,
    marked,
    may_hold,
    process_table,
    send,
    usage,
    with_descendants,
)
from orchestrator.agent.supervisor import command_of, read_record, write_atomically

# After a partition no end of input ever comes. The controller connects again if it needs to.
IDLE_SECONDS = 120
TAIL_BYTES = 4096

_SLOW_TASKS: dict[str, Callable[..., Json]] = {"fetch": fetch, "unreached": unreached}


class Agent:
    """Each public method is a request that the controller can make."""

    def __init__(self, work_dir: str, source: str) -> None:
        self._root = Path(work_dir, f"orch-{os.getuid()}")
        self._source = source
        self._results: dict[str, queue.SimpleQueue[Json]] = {}
        self._container_pids: dict[str, int | None] = {}

    def survey(self, host: str, interface: str | None, tools: dict[str, Json]) -> Json:
        """All that can be asked before there is a plan."""
        address, problem = "", []
        try:
            address = own_address(host, interface)
        except RefusedError as refusal:
            problem = list(refusal.args)
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/opt/rocm/bin:/usr/sbin"
        nicctl = ["nicctl", "show", "qos"]
        has_nicctl = bool(tools) and shutil.which("nicctl")
        tool, outputs = None, {}
        for name in filter(shutil.which, tools):  # a node may have another vendor's tool too
            found = run_all(tools[name])
            if not tool or (outputs["memory"][0] and not found["memory"][0]):
                tool, outputs = name, found
            if not outputs["memory"][0]:
                break
        limits = {"nofile": resource.RLIMIT_NOFILE, "memlock": resource.RLIMIT_MEMLOCK}
        return {
            "address": address,
            "address_problem": problem,
            "python": sys.version.split()[0],
            "limits": {name: resource.getrlimit(limit)[1] for name, limit in limits.items()},
            "free_bytes": shutil.disk_usage(self._folder("")).free,
            "rdma": rdma_devices(),
            "tool": tool,
            "qos": run(nicctl)[1] if has_nicctl else "",
            "outputs": outputs,
        }

    def examine(
        self,
        address: str,
        ports: list[int],
        peers: dict[str, list[Any]],
        model_folder: str | None,
        mounts: list[str],
        commands: dict[str, list[str]],
    ) -> Json:
        return {
            "busy_ports": [port for port in ports if is_busy(address, port)],
            "unreached": unreached(peers),
            "model": model_folder and model_files(Path(model_folder)),
            "missing_mounts": [path for path in mounts if not os.path.exists(path)],
            "commands": run_all(commands),
        }

    def facts(self) -> Json:
        return facts()

    def run(self, argv: list[str], seconds: float = 60) -> tuple[int, str]:
        return run(argv, seconds)

    def try_launch(self, launch: Json, seconds: float) -> tuple[int, str]:
        argv, env = command_of(launch)
        result = run(argv, seconds, env)
        if result[0] == 124 and launch["container"]:
            remove_containers(launch["container"])
        return result

    def later(self, key: str, task: str, request: Json) -> list[Json]:
        """Empty until the result has come. It never blocks, so that `status` is not held up."""
        if key not in self._results:
            results = self._results[key] = queue.SimpleQueue()
            work = _SLOW_TASKS[task]
            threading.Thread(target=lambda: results.put(work(**request)), daemon=True).start()
        with contextlib.suppress(queue.Empty):
            result = self._results[key].get(timeout=0.01)
            del self._results[key]
            return [result]
        return []

    def prepare(self, process: str) -> list[str] | None:
        """The command of its supervisor, or None if it was started before."""
        import hashlib

        folder = self._folder(process)
        if read_record(folder) or self._members([process]):
            return None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        program = self._root / f"agent-{hashlib.sha256(self._source.encode()).hexdigest()[:16]}.py"
        if not program.exists():
            write_atomically(program, self._source)
        return [sys.executable, "-I", "-S", str(program), str(folder)]

    def start(self, process: str, supervisor: list[str], launch: Json) -> None:
        """It makes no folder, so a request that arrives after `forget` starts nothing."""
        if not (read_record(self._folder(process)) or self._members([process])):
            subprocess.run(
                supervisor,
                input=json.dumps(launch).encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, MARKER: process},
                start_new_session=True,
            )
        if not (read_record(self._folder(process)) or self._members([process])):
            message = f"could not start {process}: {self._tail(process)}"
            raise RefusedError(message, f"Check that {self._root} has free space.")

    def status(self, processes: list[str]) -> list[Json]:
        return [self._status(process) for process in processes]

    def activity(
        self, process: str, container: Json | None, address: str, ports: list[int]
    ) -> Json | None:
        """What it has used so far, and who listens on its ports. None if it cannot be seen."""
        # Read first: whoever holds one of these sockets is then sure to be in the process table.
        listening, members = listeners(address, ports), self._members([process])
        if container:
            pid = self._container_pids.get(process) or container_pid(container)
            self._container_pids[process] = pid
            members = with_descendants({pid}, process_table()) if pid else []
        if not members:
            return None
        foreign = {s for s in listening if not any(may_hold(entry, s) for entry in members)}
        foreign &= set(listeners(address, ports))  # an engine may have been only trying the port
        return {
            **usage(members),
            "own_ports": sorted(s.port for s in listening if s not in foreign),
            "foreign_ports": sorted(s.port for s in foreign),
        }

    def engine_pid(self, pid: int | None, container: Json | None) -> int | None:
        """The first child of the runtime's own process, or of a container's init."""
        pid = container_pid(container) if container else pid
        children = [entry for entry in process_table() if entry.parent == pid]
        engines = [entry for entry in children if not is_file_system(entry.pid)]
        return min(engines, key=lambda entry: entry.born).pid if engines else pid

    def log(self, process: str, offset: int, limit: int) -> Json:
        return self.read(str(self._folder(process) / "log"), offset, limit)

    def read(self, path: str, offset: int, limit: int) -> Json:
        """A negative offset counts from the end. A missing file reads as empty."""
        try:
            with open(path, "rb") as file:
                file.seek(offset if offset >= 0 else max(file.seek(0, os.SEEK_END) + offset, 0))
                return {"data": base64.b64encode(file.read(limit)).decode(), "end": file.tell()}
        except (FileNotFoundError, NotADirectoryError):
            return {"data": "", "end": 0}

    def stop(self, containers: dict[str, Json | None], grace: float) -> None:
        """Stop these processes and their containers, and return once all are gone."""
        started = [name for name in containers if self._folder(name).exists()]
        supervisors = [read_record(self._folder(name)).get("supervisor") for name in started]
        spared = {recorded[0] for recorded in supervisors if recorded and is_alive(recorded)}
        for entry in self._members(list(containers)):
            if entry.pid not in spared:
                send(entry, signal.SIGTERM)
                send(entry, signal.SIGCONT)
        kill_at = time.monotonic() + grace
        while members := self._members(list(containers)):
            if time.monotonic() > kill_at + KILL_SECONDS:
                pids = ", ".join(str(entry.pid) for entry in members)
                raise RefusedError(
                    f"pid {pids} survived SIGKILL", "Look for a hung driver in dmesg."
                )
            if time.monotonic() > kill_at:
                # Supervisors go last: while they live, no orphan can slip away to init.
                for entry in [entry for entry in members if entry.pid not in spared] or members:
                    send(entry, signal.SIGKILL)
            time.sleep(0.05)
        for name in started:
            container = containers[name]
            if container and shutil.which(container["find"][0]):
                remove_containers(container)

    def forget(self, containers: dict[str, Json | None]) -> None:
        for folder in map(self._folder, containers):
            shutil.rmtree(folder, ignore_errors=True)
            # Other hosts may share this file system, and so this deployment's folder.
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
        # A killed controller's last request may have been carried out since `stop`.
        if late := {name: found for name, found in containers.items() if self._members([name])}:
            self.stop(late, grace=0)
            for container in filter(None, late.values()):
                remove_containers(container)

    def _folder(self, process: str) -> Path:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = self._root.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
            message = f"{self._root} is not a folder that only you can write to"
            raise RefusedError(message, "Remove it, or set work_dir in the cluster file.")
        if found.st_mode & 0o077:
            self._root.chmod(0o700)
        return self._root / process

    def _members(self, processes: list[str]) -> list[Entry]:
        """All that is ours. The marker finds what was orphaned by a killed supervisor."""
        table = process_table()
        roots = marked(table, processes)
        for record in (read_record(self._folder(name)) for name in processes):
            roots |= {record[k][0] for k in ("supervisor", "main") if is_alive(record.get(k))}
        return with_descendants(roots, table)

    def _status(self, process: str) -> Json:
        record = read_record(self._folder(process))
        if not record:
            return {"state": "absent"}
        alive = is_alive(record["supervisor"]) or is_alive(record.get("main"))
        record = read_record(self._folder(process)) or record  # it may have ended meanwhile
        return {
            "state": "running" if alive and "ended" not in record else "exited",
            "pid": record["main"][0] if "main" in record else None,
            "exit_status": record.get("exit_status"),
            "seconds": record.get("ended", time.time()) - record["started"],
            "ended_ago": time.time() - record["ended"] if "ended" in record else None,
            "has_rebooted": record["supervisor"][2] != boot_id(),
            "tail": self._tail(process),
        }

    def _tail(self, process: str) -> str:
        data = base64.b64decode(self.log(process, -TAIL_BYTES, TAIL_BYTES)["data"])
        # A secret that was cut in two could not be masked.
        return (
            data.split(None, 1)[-1] if len(data) == TAIL_BYTES and data.strip() else data
        ).decode(errors="replace")


def serve(work_dir: str, source: str) -> None:
    agent = Agent(work_dir, source)
    # A request is sent only after the last reply, so none can wait unseen in the buffer.
    line = sys.stdin.readline()
    while line:
        request = json.loads(line)
        try:
            reply = {"result": getattr(agent, request["method"])(**request["arguments"])}
        except RefusedError as refusal:
            reply = {"error": refusal.args[0], "remedy": refusal.args[1]}
        except OSError as error:
            reply = {"error": str(error), "remedy": "Check the node's permissions and free space."}
        print(REPLY_PREFIX + json.dumps(reply), flush=True)
        line = sys.stdin.readline() if select.select([0], [], [], IDLE_SECONDS)[0] else ""
