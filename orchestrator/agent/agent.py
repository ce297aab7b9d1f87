"""Starts, watches and stops processes on one node.

The controller sends this file over the connection, so a node needs only Python 3.8 and Linux.
`serve` answers one JSON request per line. `supervise` outlives the connection, as the parent of
one server. A process is known by "DEPLOYMENT/NAME", which is also the path of its folder.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import fcntl
import functools
import ipaddress
import json
import os
import queue
import re
import resource
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable, Dict, NamedTuple

Json = Dict[str, Any]

REPLY_PREFIX = "orch-agent:"  # login scripts may print to the same stream
MARKER = "ORCH_PROCESS"
KILL_SECONDS = 60  # releasing a lot of GPU memory is slow

# A server inherits only these, so that a stray `export` cannot change a launch.
INHERITED = {"PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"}
INHERITED |= {"HF_HOME", "HF_TOKEN", "HF_ENDPOINT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}
SLURM_GPUS = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")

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


def is_file_system(pid: int) -> bool:
    """Without root, Apptainer starts FUSE programs to mount an image."""
    with contextlib.suppress(OSError):
        return "fuse" in Path(f"/proc/{pid}/comm").read_text(errors="replace")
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


# ---- The supervisor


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
    inherited = {k: v for k, v in os.environ.items() if launch["is_client"] or k in keep}
    env = {os.fsencode(name): os.fsencode(value) for name, value in inherited.items()}
    env.update((name.encode(), value.encode()) for name, value in launch["env"].items())
    return [word.encode() for word in launch["argv"]], env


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
        self._replies: dict[str, queue.SimpleQueue[Json]] = {}

    def survey(self, host: str, interface: str | None, tools: dict[str, Json]) -> Json:
        """All that can be asked before there is a plan."""
        address, problem = "", []
        try:
            address = own_address(host, interface)
        except RefusedError as refusal:
            problem = list(refusal.args)
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/opt/rocm/bin:/usr/sbin"
        tool = next(filter(shutil.which, tools), None)
        nicctl = ["nicctl", "show", "qos"]
        has_nicctl = bool(tools) and shutil.which("nicctl")
        outputs = run_all({**tools.get(tool or "", {}), **({"qos": nicctl} if has_nicctl else {})})
        limits = {"nofile": resource.RLIMIT_NOFILE, "memlock": resource.RLIMIT_MEMLOCK}
        return {
            "address": address,
            "address_problem": problem,
            "python": sys.version.split()[0],
            "limits": {name: resource.getrlimit(limit)[1] for name, limit in limits.items()},
            "free_bytes": shutil.disk_usage(self._folder("")).free,
            "rdma": rdma_devices(),
            "tool": tool,
            "qos": outputs.pop("qos", (0, ""))[1],
            "outputs": outputs,
        }

    def examine(
        self,
        address: str,
        ports: list[int],
        peers: dict[str, str],
        peer_port: int,
        model_folder: str | None,
        commands: dict[str, list[str]],
    ) -> Json:
        knocks = at_once({k: functools.partial(knock, to, peer_port) for k, to in peers.items()})
        return {
            "busy_ports": [port for port in ports if is_busy(address, port)],
            "unreached": {peer: why for peer, why in knocks.items() if why},
            "model": model_folder and model_files(Path(model_folder)),
            "commands": run_all(commands),
        }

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

    def run(self, argv: list[str], seconds: float = 60) -> tuple[int, str]:
        return run(argv, seconds)

    def try_launch(self, launch: Json, seconds: float) -> tuple[int, str]:
        argv, env = command_of(launch)
        result = run(argv, seconds, env)
        if result[0] == 124 and launch["container"]:
            remove_containers(launch["container"])
        return result

    def http(self, key: str, request: Json) -> Json | None:
        """None until the reply has come. It never blocks, so that `status` is not held up."""
        if key not in self._replies:
            self._replies[key] = queue.SimpleQueue()
            threading.Thread(
                target=fetch, args=[self._replies[key]], kwargs=request, daemon=True
            ).start()
        with contextlib.suppress(queue.Empty):
            reply = self._replies[key].get(timeout=0.01)
            del self._replies[key]
            return reply
        return None

    def prepare(self, process: str) -> list[str] | None:
        """The command of its supervisor, or None if it was started before."""
        import hashlib

        folder = self._folder(process)
        if read_record(folder):
            return None
        folder.mkdir(parents=True, exist_ok=True)
        program = self._root / f"agent-{hashlib.sha256(self._source.encode()).hexdigest()[:16]}.py"
        if not program.exists():
            write_atomically(program, self._source)
        return [sys.executable, "-I", "-S", str(program), str(folder)]

    def start(self, process: str, launch: Json) -> None:
        if supervisor := self.prepare(process):
            subprocess.run(
                supervisor,
                input=json.dumps(launch).encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, MARKER: process},
                start_new_session=True,
            )
        if not read_record(self._folder(process)):
            message = f"could not start {process}: {self._tail(process)}"
            raise RefusedError(message, f"Check that {self._root} has free space.")

    def status(self, processes: list[str]) -> list[Json]:
        return [self._status(process) for process in processes]

    def engine_pid(self, pid: int, container: Json | None) -> int | None:
        """The first child of the runtime's own process, or of a container's init."""
        if container:
            ids = find_containers(container)
            output = run(container["print_pid"] + ids[:1])[1] if ids else ""
            if not output.isdigit() or output == "0":
                return None
            pid = int(output)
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


# ---- The node


def own_address(host: str, interface: str | None) -> str:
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


def knock(address: str, port: int) -> str:
    """Why the address cannot be reached. A refusal is an answer, so nothing need be listening."""
    try:
        socket.create_connection((address, port), timeout=3).close()
    except ConnectionRefusedError:
        pass
    except OSError as error:
        return error.strerror or "timed out"
    return ""


def fetch(
    replies: queue.SimpleQueue[Json], url: str, timeout: float, headers: Json, body: str | None
) -> None:
    import http.client

    authority, _, path = url.partition("//")[2].partition("/")
    try:
        with contextlib.closing(http.client.HTTPConnection(authority, timeout=timeout)) as server:
            server.request("GET" if body is None else "POST", f"/{path}", body, headers)
            response = server.getresponse()
            replies.put(
                {"status": response.status, "text": response.read().decode(errors="replace")}
            )
    except (OSError, ValueError, http.client.HTTPException) as error:
        replies.put({"failure": str(error) or repr(error)})


def rdma_devices() -> dict[str, bool]:
    found = {}
    for device in sorted(Path("/sys/class/infiniband").glob("*")):
        with contextlib.suppress(OSError):
            found[device.name] = any(
                "ACTIVE" in p.read_text() for p in device.glob("ports/*/state")
            )
    return found


def model_files(folder: Path) -> Json:
    found: Json = {"missing": [], "short": [], "bytes": 0, "unreadable": ""}
    try:
        names = sorted(path.name for path in folder.iterdir())
        indexes = [name for name in names if name.endswith(".index.json")]
        index = max(indexes, key=lambda name: "safetensors" in name, default=None)
        listed = json.loads((folder / index).read_bytes())["weight_map"].values() if index else ()
        loose = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
        for name in ["config.json", *(sorted(set(listed)) or loose or ["any weights"])]:
            if not (path := folder / name).is_file():
                found["missing"].append(name)
                continue
            found["bytes"] += path.stat().st_size
            found["short"] += [name] if is_cut_short(path) else []
    except FileNotFoundError:
        found["missing"] = ["everything: it does not exist"]
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        found["unreadable"] = repr(error)
    return found


def is_cut_short(path: Path) -> bool:
    """A safetensors file starts with the length of a header that says where its data ends."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if path.suffix != ".safetensors" or length > min(size - 8, 1 << 27):
            return size == 0 or start == b"version "  # which is how a Git LFS pointer starts
        ends = re.findall(rb'"data_offsets":\s*\[\d+,\s*(\d+)', file.read(length))
    return size < 8 + length + max(map(int, ends), default=0)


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
    supervise(Path(sys.argv[1]), in_foreground="--foreground" in sys.argv)
