"""Starts, watches and stops processes on one node.

The controller sends this file over the connection, so a node needs only Python 3.8 and Linux.
`serve` answers one JSON request per line. `supervise` outlives the connection, as the parent of
one server. A process is known by "DEPLOYMENT/NAME", which is also the path of its folder.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import errno
import fcntl
import hashlib
import ipaddress
import json
import os
import re
import resource
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Dict, NamedTuple

Json = Dict[str, Any]

REPLY_PREFIX = "orch-agent:"  # login scripts may print to the same stream
MARKER = "ORCH_PROCESS"
KILL_SECONDS = 60  # releasing a lot of GPU memory is slow

# A server inherits only these, so that a stray `export` cannot change a launch.
INHERITED = {"PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"}
INHERITED |= {"HF_HOME", "HF_TOKEN", "HF_ENDPOINT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}

PR_SET_CHILD_SUBREAPER = 36
SIOCGIFADDR, SIOCGIFNETMASK = 0x8915, 0x891B


class RefusedError(Exception):
    """Its arguments are a message and a remedy for the user."""


# ---- The process table


class Entry(NamedTuple):
    pid: int
    parent: int
    born: int  # with the boot id and the pid, this tells a process from any later one


def look_up(pid: int) -> Entry | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    # A zombie leader may still have threads that hold ports and memory.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return Entry(pid, int(fields[1]), int(fields[19]))


def process_table() -> list[Entry]:
    entries = (look_up(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [entry for entry in entries if entry]


def identity(pid: int) -> list[Any]:
    entry = look_up(pid)
    return [pid, entry and entry.born, Path("/proc/sys/kernel/random/boot_id").read_text()]


def is_alive(recorded: list[Any] | None) -> bool:
    return recorded is not None and recorded[1] is not None and identity(recorded[0]) == recorded


def has_marker(pid: int, process: str) -> bool:
    try:
        environ = Path(f"/proc/{pid}/environ")
        is_mine = environ.stat().st_uid == os.getuid()
        return is_mine and f"{MARKER}={process}".encode() in environ.read_bytes().split(b"\0")
    except OSError:
        return False


def with_descendants(roots: set[int], table: list[Entry]) -> list[Entry]:
    found = set(roots)
    while children := {entry.pid for entry in table if entry.parent in found} - found:
        found |= children
    return [entry for entry in table if entry.pid in found]


def send(entry: Entry, signal_number: int) -> None:
    current = look_up(entry.pid)
    if current and current.born == entry.born:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(entry.pid, signal_number)


# ---- Records and helper commands


def read_record(folder: Path) -> Json:
    try:
        return dict(json.loads((folder / "record.json").read_text()))
    except (OSError, ValueError):
        return {}


def write_atomically(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    scratch.write_text(text)
    scratch.replace(path)


def run(argv: list[str], timeout: float = 60) -> tuple[int, str]:
    """The exit status, and what it printed: its errors, if it failed."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return 127, str(error)
    output = done.stderr if done.returncode else done.stdout
    return done.returncode, output.decode(errors="replace").strip()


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


# ---- The supervisor


def supervise(folder: Path) -> None:
    launch = json.load(sys.stdin)
    if os.fork():
        return
    # Engines' children leave the process group, and some launchers exit early. As a subreaper
    # this process stays the ancestor of them all.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    record = {"supervisor": identity(os.getpid()), "started": time.time()}
    server = None
    try:
        server = spawn(launch)
        record["main"] = identity(server.pid)
    except OSError as error:
        print(f"cannot run {launch['argv'][0]}: {error.strerror}", file=sys.stderr, flush=True)
    try:
        write_atomically(folder / "record.json", json.dumps(record))
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # `start` waits for this pipe to close
        status = wait_for(server.pid, launch["may_detach"]) if server else 127
        record.update(exit_status=status, ended=time.time())
        write_atomically(folder / "record.json", json.dumps(record))
    finally:
        kill_descendants()
        if launch["container"]:
            with contextlib.suppress(RefusedError):  # `stop` tries again, and reports it
                remove_containers(launch["container"])


def spawn(launch: Json) -> subprocess.Popen[bytes]:
    # A runtime's client needs the user's whole environment, and passes none of it on.
    keep = os.environ.keys() if launch["container"] else INHERITED
    env = {os.fsencode(k): os.fsencode(v) for k, v in os.environ.items() if k in keep}
    # Without SPT_NOENV, setproctitle overwrites the marker.
    own = {**launch["env"], MARKER: os.environ[MARKER], "SPT_NOENV": "1"}
    env.update((name.encode(), value.encode()) for name, value in own.items())
    argv = [word.encode() for word in launch["argv"]]
    return subprocess.Popen(
        argv, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
    )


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


# ---- Requests


class Agent:
    """Each public method is a request that the controller can make."""

    def __init__(self, work_dir: str, source: str) -> None:
        self._root = Path(work_dir, f"orch-{os.getuid()}")
        self._source = source

    def address(self, host: str, interface: str | None) -> str:
        """The host's own address or, if that is not on the interface's network, the interface's."""
        own = None
        # The address that SSH came in on is right even when `host` is only an alias.
        for name in [*os.environ.get("SSH_CONNECTION", "").split()[2:3], host]:
            with contextlib.suppress(OSError, UnicodeError):
                own = own or socket.gethostbyname(name)
        if interface:
            network = interface_address(interface)
            return own if own and ipaddress.ip_address(own) in network.network else str(network.ip)
        if not own:
            raise RefusedError("has no IPv4 address by that name", "Set interface in the cluster.")
        return own

    def facts(self) -> Json:
        def first(path: str, pattern: str) -> str | None:
            with contextlib.suppress(OSError):
                found = re.search(pattern, Path(path).read_text(errors="replace"), re.MULTILINE)
                return found[1] if found else None
            return None

        return {
            "hostname": socket.gethostname(),
            "system": first("/etc/os-release", r'^PRETTY_NAME="?([^"\n]*)'),
            "kernel": os.uname().release,
            "cpu": first("/proc/cpuinfo", r"^model name\s*: (.*)"),
            "cores": os.cpu_count(),
            "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
            "amdgpu": first("/sys/module/amdgpu/version", "(.+)"),
            "nvidia": first("/sys/module/nvidia/version", "(.+)"),
        }

    def busy_ports(self, address: str, ports: list[int]) -> list[int]:
        return [port for port in ports if is_busy(address, port)]

    def which(self, program: str, path: str | None) -> str | None:
        return shutil.which(program, path=path)

    def run(self, argv: list[str]) -> tuple[int, str]:
        return run(argv)

    def start(self, process: str, launch: Json) -> None:
        """Does nothing for a process that was started before, so it is safe to repeat."""
        folder = self._folder(process)
        if read_record(folder):
            return
        folder.mkdir(parents=True, exist_ok=True)
        program = self._root / f"agent-{hashlib.sha256(self._source.encode()).hexdigest()[:16]}.py"
        write_atomically(program, self._source)
        with (folder / "log").open("ab") as log:
            subprocess.run(
                [sys.executable, "-I", "-S", str(program), str(folder)],
                input=json.dumps(launch).encode(),
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, MARKER: process},
                start_new_session=True,
            )
        if not read_record(folder):
            message = f"could not start {process}: {self._tail(process)}"
            raise RefusedError(message, f"Check that {self._root} has free space.")

    def status(self, processes: list[str]) -> list[Json]:
        return [self._status(process) for process in processes]

    def container_pid(self, container: Json) -> int | None:
        """The pid on the host of the command that the container's init runs."""
        ids = find_containers(container)
        output = run(container["print_pid"] + ids[:1])[1] if ids else ""
        if not output.isdigit() or output == "0":
            return None
        children = [entry for entry in process_table() if entry.parent == int(output)]
        return min(children, key=lambda entry: entry.born).pid if children else int(output)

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

    def forget(self, processes: list[str]) -> None:
        for folder in map(self._folder, processes):
            shutil.rmtree(folder, ignore_errors=True)
            # Other hosts may share this file system, and so this deployment's folder.
            with contextlib.suppress(OSError):
                folder.parent.rmdir()

    def _folder(self, process: str) -> Path:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = self._root.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
            message = f"{self._root} is not a folder that only you can write to"
            raise RefusedError(message, "Remove it, or set work_dir in the cluster file.")
        return self._root / process

    def _members(self, processes: list[str]) -> list[Entry]:
        """All that is ours. The marker finds what was orphaned by a killed supervisor."""
        table = process_table()
        roots = {e.pid for e in table if any(has_marker(e.pid, name) for name in processes)}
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
            "tail": self._tail(process),
        }

    def _tail(self, process: str) -> str:
        return base64.b64decode(self.log(process, -4096, 4096)["data"]).decode(errors="replace")


def interface_address(name: str) -> ipaddress.IPv4Interface:
    with socket.socket() as probe:
        try:
            address, mask = (
                socket.inet_ntoa(fcntl.ioctl(probe, ask, struct.pack("256s", name.encode()))[20:24])
                for ask in (SIOCGIFADDR, SIOCGIFNETMASK)
            )
        except OSError:
            known = ", ".join(name for _, name in socket.if_nameindex())
            message = f"has no interface {name} with an IPv4 address"
            raise RefusedError(
                message, f"Set interface in the cluster to one of: {known}."
            ) from None
    return ipaddress.IPv4Interface(f"{address}/{mask}")


def is_busy(address: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as servers do
        try:
            probe.bind((address, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
            message = f"cannot bind {address}:{port}: {error.strerror}"
            raise RefusedError(
                message, "Check hosts, interface and ports in the cluster."
            ) from None
    return False


def serve(work_dir: str, source: str) -> None:
    agent = Agent(work_dir, source)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = {"result": getattr(agent, request["method"])(**request["arguments"])}
        except RefusedError as refusal:
            reply = {"error": refusal.args[0], "remedy": refusal.args[1]}
        except OSError as error:
            reply = {"error": str(error), "remedy": "Check the node's permissions and free space."}
        print(REPLY_PREFIX + json.dumps(reply), flush=True)


if __name__ == "__main__":
    supervise(Path(sys.argv[1]))
