"""The requests that the controller can make of a node."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Sequence

from orchestrator.node.agent.checkpoints import find_checkpoint
from orchestrator.node.agent.commands import (
    KILL_SECONDS,
    Json,
    RefusedError,
    container_pid,
    find_containers,
    remove_containers,
    run,
    run_all,
)
from orchestrator.node.agent.folders import (
    claim,
    make_private,
    note_traces,
    release,
    write_atomically,
)
from orchestrator.node.agent.inspection import connects, facts, fetch, is_busy, unreached
from orchestrator.node.agent.processes import (
    LABEL,
    MARKER,
    Entry,
    boot_id,
    is_alive,
    is_file_system,
    listeners,
    look_up,
    marked,
    may_hold,
    open_connections,
    process_table,
    send,
    server_among,
    supervised_pid,
    usage,
    with_descendants,
)
from orchestrator.node.agent.sensors import Sensors
from orchestrator.node.agent.supervisor import command_of, read_record
from orchestrator.node.agent.survey import survey
from orchestrator.node.agent.weights import model_files

TAIL_BYTES = 4096


class Agent:
    """Each public method is a request. Several may run at once, and each is safe to repeat."""

    def __init__(self, work_dir: str, source: str) -> None:
        self._root = Path(work_dir, f"orch-{os.getuid()}")
        self._source = source
        self._container_pids: dict[str, int | None] = {}

    def survey(self, **questions: Any) -> Json:
        return {**survey(**questions), "free_bytes": shutil.disk_usage(self._folder("")).free}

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

    def checkpoint(self, folder: str | None, name: str) -> Json | None:
        return find_checkpoint(folder, name, with_sizes=True)

    def facts(self) -> Json:
        return facts()

    def run(self, argv: list[str], seconds: float = 60) -> tuple[int, str]:
        return run(argv, seconds)

    def run_all(self, commands: dict[str, list[str]]) -> Json:
        return run_all(commands)

    def try_launch(self, launch: Json, seconds: float) -> tuple[int, str]:
        argv, env = command_of(launch)
        result = run(argv, seconds, env)
        if result[0] == 124 and launch["container"]:
            remove_containers(launch["container"])
        return result

    def fetch(
        self, url: str, seconds: float, headers: Json, body: str | None, verb: str = ""
    ) -> Json:
        return fetch(url, seconds, headers, body, verb)

    def scrape(self, url: str, seconds: float, pattern: str) -> str:
        """Gives only the lines of a page that match, since the rest may be a megabyte."""
        reply = fetch(url, seconds, {}, None)
        if reply.get("status") != 200:
            raise RefusedError(reply.get("failure") or f"HTTP {reply['status']}", "")
        return "\n".join(re.findall(pattern, "\n" + reply["text"]))

    def sensors(self) -> Json:
        return self._hardware.read()

    def counters(self, rdma_devices: list[str]) -> Json:
        return self._hardware.counters(rdma_devices)

    def connects(self, address: str, port: int) -> bool:
        return connects(address, port)

    def open_connections(self, address: str, port: int) -> int:
        return open_connections(address, port)

    def unreached(self, peers: dict[str, list[Any]]) -> Json:
        return unreached(peers)

    def prepare(
        self,
        process: str,
        folders: Sequence[str] = (),
        files: dict[str, str] | None = None,
        label: str = "",
    ) -> list[str] | None:
        """Gives the command of the process's supervisor, or None if it was started before."""
        import hashlib

        folder = self._folder(process)
        if read_record(folder) or self._members([process]):
            return None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folders:
            claim(folder, list(folders), files or {})
        program = self._root / f"agent-{hashlib.sha256(self._source.encode()).hexdigest()[:16]}.py"
        if not program.exists():
            write_atomically(program, self._source)
        return [sys.executable, "-I", "-S", str(program), str(folder), LABEL + label]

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

    def status(self, processes: list[str], started: Sequence[str] = ()) -> list[Json]:
        """Those in `started` are looked for even if a cleaner of /tmp has taken their records."""
        return [self._status(process, process in started) for process in processes]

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
        if foreign:  # an engine may have been only trying the port
            foreign &= set(listeners(address, ports))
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

    def beside(self, process: str, container: Json | None, folder: str, argv: list[str]) -> str:
        """Runs a command with one more word: that folder, as the process sees it."""
        if container:
            argv = [*container["enter"], *find_containers(container)[:1], *argv, folder]
        else:
            start = "root" if folder.startswith("/") else "cwd"
            views = (f"/proc/{entry.pid}/{start}/{folder}" for entry in self._members([process]))
            argv = [*argv, next(filter(os.path.isdir, views), folder)]
        status, output = run(argv)
        if status:
            raise RefusedError(f"cannot read {folder}: {output[-300:]}", "Check its permissions.")
        return output

    def expect_traces(self, process: str, folder: str | None, earlier: list[str]) -> None:
        """Notes where a profile is written, so that `forget` clears up after one that is killed."""
        note_traces(self._folder(process), folder, earlier)

    def log(self, process: str, offset: int, limit: int) -> Json:
        path = str(self._folder(process) / "log")
        return {**self.read(path, offset, limit), "path": path}

    def read(self, path: str, offset: int, limit: int) -> Json:
        """A negative offset counts from the end. A missing file reads as empty."""
        try:
            with open(path, "rb") as file:
                file.seek(offset if offset >= 0 else max(file.seek(0, os.SEEK_END) + offset, 0))
                return {"data": base64.b64encode(file.read(limit)).decode(), "end": file.tell()}
        except (FileNotFoundError, NotADirectoryError):
            return {"data": "", "end": 0}

    def ask_to_stop(self, process: str, address: str, port: int) -> None:
        """Send SIGTERM to the server on this port, and to none of its children. Do not wait.

        A server in a daemon's container is out of sight, and its client passes the signal on.
        """
        record, members = read_record(self._folder(process)), self._members([process])
        self._note_stop(process, record)
        server = server_among(members, listeners(address, [port]))
        if not server and is_alive(record.get("main")):
            server = look_up(record["main"][0])
        if server:
            send(server, signal.SIGTERM)

    def stop(self, containers: dict[str, Json | None], grace: float) -> dict[str, Json]:
        """Stop these processes and their containers. Return the status of those that had died.

        A server gets SIGTERM before its children do, because it needs them to finish its requests.
        Whatever is left after `grace` seconds gets SIGKILL.
        """
        started = [n for n in containers if self._folder(n).exists() or self._members([n])]
        records = {name: read_record(self._folder(name)) for name in started}
        gone = [name for name, found in records.items() if self._note_stop(name, found)]
        supervisors = [record.get("supervisor") for record in records.values()]
        spared = {recorded[0] for recorded in supervisors if recorded and is_alive(recorded)}
        servers = self._signal_servers(started, spared)
        kill_at = time.monotonic() + grace
        while members := self._members(list(containers)):
            living = {entry.pid for entry in members}
            serverless = [name for name, pid in servers.items() if pid not in living]
            for entry in self._members(serverless) if serverless else ():
                if entry.pid not in spared:
                    send(entry, signal.SIGTERM)
            servers = {name: pid for name, pid in servers.items() if pid in living}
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
        # A launcher may exit while its child serves, so only a recorded end or SIGKILL is a death.
        ends = {name: self._status(name, False) for name in gone}
        return {
            name: end
            for name, end in ends.items()
            if "ended" in records[name] or end.get("exit_status") == -signal.SIGKILL
        }

    def forget(self, containers: dict[str, Json | None]) -> None:
        for folder in map(self._folder, containers):
            release(folder)
            shutil.rmtree(folder, ignore_errors=True)
            # Other hosts may share this file system, and so this deployment's folder.
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
        # A killed controller's last request may have been carried out since `stop`.
        if late := {name: found for name, found in containers.items() if self._members([name])}:
            self.stop(late, grace=0)
            for container in filter(None, late.values()):
                remove_containers(container)

    @functools.cached_property
    def _hardware(self) -> Sensors:
        return Sensors()

    def _signal_servers(self, processes: list[str], spared: set[int]) -> dict[str, int | None]:
        """Send SIGTERM to each process's server, and return its pid, or None if none listens."""
        pids, listening = {}, listeners()
        for name in processes:
            members = [entry for entry in self._members([name]) if entry.pid not in spared]
            server = server_among(members, listening)
            pids[name] = server.pid if server else None
            if server:
                send(server, signal.SIGTERM)
            for entry in members:
                send(entry, signal.SIGCONT)
        return pids

    def _note_stop(self, process: str, record: Json) -> bool:
        """Gives whether the process has died by itself, and not from an earlier `stop`."""
        mark = self._folder(process) / "stopped"
        if record and not is_alive(record.get("main")):
            return not mark.exists()
        with contextlib.suppress(OSError):
            mark.touch()
        return False

    def _folder(self, process: str) -> Path:
        make_private(self._root)
        return self._root / process

    def _members(self, processes: list[str]) -> list[Entry]:
        """Finds all that these processes started, even the orphans of a killed supervisor."""
        table = process_table()
        roots = marked(table, processes)
        for record in (read_record(self._folder(name)) for name in processes):
            roots |= {record[k][0] for k in ("supervisor", "main") if is_alive(record.get(k))}
        return with_descendants(roots, table)

    def _status(self, process: str, was_started: bool) -> Json:
        record = read_record(self._folder(process))
        if not record:
            members = self._members([process]) if was_started else []
            pid = supervised_pid(members, self._folder(process))
            return {"state": "running", "pid": pid} if pid else {"state": "absent"}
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
