"""Reads /proc: which processes are ours, what they use, and which sockets they hold."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from orchestrator.node.agent.commands import Json

# This variable holds a server's id in all the processes that the server starts.
MARKER = "ORCH_PROCESS"
# A supervisor has this option in its command line, with a label that says whose server it runs.
LABEL_OPTION = "--orch-holds="
_LABEL_POSITION = 5  # The command is: python -I -S PROGRAM FOLDER --orch-holds=LABEL

# These are two states of a socket in /proc/net/tcp.
_ESTABLISHED = "01"
_LISTEN = "0A"


class OsProcess(NamedTuple):
    """One row of the operating system's process table."""

    pid: int
    parent: int
    start_ticks: int  # With the boot id and the pid, this tells a process from any later one.
    cpu_ticks: int  # The CPU time of the process, and of its children that have ended.
    resident_pages: int


class Listener(NamedTuple):
    """A listening TCP socket."""

    port: int
    uid: int
    link: str  # What a link to this socket reads as, in /proc/PID/fd.


def _read(pid: int, name: str) -> bytes:
    # A large node has thousands of processes, and pathlib would double the time of a scan.
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()


def find_process(pid: int) -> OsProcess | None:
    """Return the process with this pid, or None if there is none or it has exited."""
    try:
        fields = _read(pid, "stat").rpartition(b")")[2].split()
    except OSError:
        return None
    # A zombie leader may still have threads that hold ports and memory.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return OsProcess(
        pid,
        parent=int(fields[1]),
        start_ticks=int(fields[19]),
        cpu_ticks=sum(map(int, fields[11:15])),
        resident_pages=int(fields[21]),
    )


def process_table() -> list[OsProcess]:
    """Return every living process on the node."""
    processes = (find_process(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in processes if process]


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def identity(pid: int) -> list[Any]:
    """Return [pid, start time, boot id], which no later process with the same pid will match."""
    process = find_process(pid)
    return [pid, process.start_ticks if process else None, boot_id()]


def is_alive(recorded: list[Any] | None) -> bool:
    """Return whether the very process whose `identity` was recorded is still running."""
    return recorded is not None and recorded[1] is not None and identity(recorded[0]) == recorded


def marked_pids(table: list[OsProcess], server_ids: list[str]) -> set[int]:
    """Return the pids of this user's processes whose environment names one of these servers."""
    markers = {f"{MARKER}={server_id}".encode() for server_id in server_ids}
    pids = set()
    for process in table:
        with contextlib.suppress(OSError):
            is_mine = os.stat(f"/proc/{process.pid}/environ").st_uid == os.getuid()
            if is_mine and markers.intersection(_read(process.pid, "environ").split(b"\0")):
                pids.add(process.pid)
    return pids


def supervised_pid(members: list[OsProcess], folder: Path) -> int | None:
    """Return the pid of a server's main process: its supervisor's oldest child in `members`.

    The supervisor is known by the server's `folder` on its command line. Return None if no member
    is its child.
    """
    for process in sorted(members, key=lambda process: process.start_ticks):
        with contextlib.suppress(OSError):
            if os.fsencode(folder) in _read(process.parent, "cmdline").split(b"\0"):
                return process.pid
    return None


def supervisor_labels() -> list[str]:
    """Return the label of every orch server on this node, which names its deployment and user.

    The labels are read from the command lines of the processes that supervise the servers.
    """
    labels = set()
    for process in process_table():
        with contextlib.suppress(OSError, IndexError):
            argv = _read(process.pid, "cmdline").decode(errors="replace").split("\0")
            if argv[_LABEL_POSITION].startswith(LABEL_OPTION):
                labels.add(argv[_LABEL_POSITION][len(LABEL_OPTION) :])
    return sorted(labels)


def is_fuse_helper(pid: int) -> bool:
    """Return whether this is a FUSE program, which rootless Apptainer starts to mount an image."""
    with contextlib.suppress(OSError):
        return "fuse" in Path(f"/proc/{pid}/comm").read_text(errors="replace")
    return False


def with_descendants(roots: set[int], table: list[OsProcess]) -> list[OsProcess]:
    """Return the processes with these pids, and all their descendants."""
    pids = set(roots)
    while children := {process.pid for process in table if process.parent in pids} - pids:
        pids |= children
    return [process for process in table if process.pid in pids]


def send_signal(process: OsProcess, signal_number: int) -> None:
    """Signal a process, unless it has ended or another process has taken its pid."""
    current = find_process(process.pid)
    if current and current.start_ticks == process.start_ticks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signal_number)


def resource_usage(processes: list[OsProcess]) -> Json:
    """Return the total CPU time, memory and I/O of these processes, which grow as a model loads."""
    io_bytes = 0
    for process in processes:
        with contextlib.suppress(OSError):  # Another user's I/O cannot be read.
            counters = Path(f"/proc/{process.pid}/io").read_text()
            io_bytes += sum(map(int, re.findall(r"(?:char|read_bytes): (\d+)", counters)))
    ticks = sum(process.cpu_ticks for process in processes)
    pages = sum(process.resident_pages for process in processes)
    return {
        "cpu_seconds": ticks / os.sysconf("SC_CLK_TCK"),
        "memory_bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "io_bytes": io_bytes,
    }


# ---- Sockets


def listeners(address: str | None = None, ports: list[int] | None = None) -> list[Listener]:
    """Return the sockets that listen on this address and these ports. None stands for any."""
    sockets = []
    for rows in _socket_tables():
        # The kernel lists listeners first, and a busy node has many other sockets.
        for row in itertools.takewhile(lambda row: row[3] == _LISTEN, rows):
            port = _local_port(row)
            if (ports is None or port in ports) and (address is None or _is_bound_to(row, address)):
                sockets.append(Listener(port, uid=int(row[7]), link=f"socket:[{row[9]}]"))
    return sockets


def open_connections(address: str, port: int) -> int:
    """Count the connections that clients hold open to this port."""
    return sum(
        row[3] == _ESTABLISHED and _local_port(row) == port and _is_bound_to(row, address)
        for rows in _socket_tables()
        for row in rows
    )


def oldest_listening(members: list[OsProcess], sockets: list[Listener]) -> OsProcess | None:
    """Return the oldest of these processes that holds one of the sockets, or None if none does.

    That process is the server itself, as opposed to its wrappers and its children.
    """
    links = {listener.link for listener in sockets}
    for process in sorted(members, key=lambda process: (process.start_ticks, process.pid)):
        with contextlib.suppress(OSError):
            if not links.isdisjoint(_open_files(process)):
                return process
    return None


def may_hold(process: OsProcess, listener: Listener) -> bool:
    """Return whether a process holds a socket.

    If the process's files cannot be read, as root's in a container, having the same user is enough.
    """
    with contextlib.suppress(OSError):
        try:
            return listener.link in _open_files(process)
        except PermissionError:
            return f"Uid:\t{listener.uid}\t".encode() in _read(process.pid, "status")
    return False


def _open_files(process: OsProcess) -> Iterator[str]:
    folder = f"/proc/{process.pid}/fd"
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(f"{folder}/{name}")


def _socket_tables() -> Iterator[Iterator[list[str]]]:
    """Yield the rows of the kernel's IPv4 table of TCP sockets, and then those of IPv6."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as file:
            next(file)
            yield map(str.split, file)


def _local_port(row: list[str]) -> int:
    return int(row[1].partition(":")[2], 16)


def _is_bound_to(row: list[str], address: str) -> bool:
    """Return whether the socket in a row of /proc/net/tcp is bound to this address, or to all."""
    bound = row[1].partition(":")[0]
    return bound.endswith(socket.inet_aton(address)[::-1].hex().upper()) or not int(bound, 16)
