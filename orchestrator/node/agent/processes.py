"""The process table: which processes are ours, and what they are doing."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from orchestrator.node.agent.commands import Json

MARKER = "ORCH_PROCESS"
LABEL = "--orch-holds="

_ESTABLISHED, _LISTEN = "01", "0A"


class Entry(NamedTuple):
    pid: int
    parent: int
    born: int  # with the boot id and the pid, this tells a process from any later one
    ticks: int  # of CPU time, with that of its ended children
    pages: int


class Listener(NamedTuple):
    port: int
    uid: int
    link: str  # how it shows among a process's files


def _read(pid: int, name: str) -> bytes:
    """A large node has thousands of processes, and pathlib would double the time of a scan."""
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()


def look_up(pid: int) -> Entry | None:
    try:
        fields = _read(pid, "stat").rpartition(b")")[2].split()
    except OSError:
        return None
    # A zombie leader may still have threads that hold ports and memory.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return Entry(
        pid, int(fields[1]), int(fields[19]), sum(map(int, fields[11:15])), int(fields[21])
    )


def process_table() -> list[Entry]:
    entries = (look_up(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [entry for entry in entries if entry]


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def identity(pid: int) -> list[Any]:
    entry = look_up(pid)
    return [pid, entry and entry.born, boot_id()]


def is_alive(recorded: list[Any] | None) -> bool:
    return recorded is not None and recorded[1] is not None and identity(recorded[0]) == recorded


def marked(table: list[Entry], processes: list[str]) -> set[int]:
    """The pids of this user's that carry the marker of one of these processes."""
    markers, found = {f"{MARKER}={process}".encode() for process in processes}, set()
    for entry in table:
        with contextlib.suppress(OSError):
            is_mine = os.stat(f"/proc/{entry.pid}/environ").st_uid == os.getuid()
            if is_mine and markers.intersection(_read(entry.pid, "environ").split(b"\0")):
                found.add(entry.pid)
    return found


def supervised_pid(members: list[Entry], folder: Path) -> int | None:
    """The oldest of these whose parent is the supervisor, which has the folder as an argument."""
    for entry in sorted(members, key=lambda entry: entry.born):
        with contextlib.suppress(OSError):
            if os.fsencode(folder) in _read(entry.parent, "cmdline").split(b"\0"):
                return entry.pid
    return None


def labels() -> list[str]:
    """Each supervisor says in its command whose process it holds, where every user can read it."""
    found: set[str] = set()
    for entry in process_table():
        with contextlib.suppress(OSError):
            words = _read(entry.pid, "cmdline").decode(errors="replace").split("\0")
            found.update(word[len(LABEL) :] for word in words[5:6] if word.startswith(LABEL))
    return sorted(found)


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


def usage(entries: list[Entry]) -> Json:
    """Totals that grow while a model loads. Another user's I/O cannot be read."""
    moved = 0
    for entry in entries:
        with contextlib.suppress(OSError):
            counters = Path(f"/proc/{entry.pid}/io").read_text()
            moved += sum(map(int, re.findall(r"(?:char|read_bytes): (\d+)", counters)))
    return {
        "cpu_seconds": sum(entry.ticks for entry in entries) / os.sysconf("SC_CLK_TCK"),
        "memory_bytes": sum(entry.pages for entry in entries) * os.sysconf("SC_PAGE_SIZE"),
        "io_bytes": moved,
    }


def _socket_tables() -> Iterator[Iterator[list[str]]]:
    """Yield the rows of the kernel's IPv4 table of TCP sockets, and then those of IPv6."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as file:
            next(file)
            yield map(str.split, file)


def _local_port(row: list[str]) -> int:
    return int(row[1].partition(":")[2], 16)


def _is_bound_to(row: list[str], address: str) -> bool:
    bound = row[1].partition(":")[0]
    return bound.endswith(socket.inet_aton(address)[::-1].hex().upper()) or not int(bound, 16)


def listeners(address: str | None = None, ports: list[int] | None = None) -> list[Listener]:
    """List the sockets that listen on this address and these ports. None stands for any."""
    return [
        Listener(_local_port(row), int(row[7]), f"socket:[{row[9]}]")
        for rows in _socket_tables()
        # The kernel lists listeners first, and a busy node has many other sockets.
        for row in itertools.takewhile(lambda row: row[3] == _LISTEN, rows)
        if ports is None or _local_port(row) in ports
        if address is None or _is_bound_to(row, address)
    ]


def open_connections(address: str, port: int) -> int:
    """Count the connections that clients hold open to this port."""
    return sum(
        row[3] == _ESTABLISHED and _local_port(row) == port and _is_bound_to(row, address)
        for rows in _socket_tables()
        for row in rows
    )


def server_among(members: list[Entry], listening: list[Listener]) -> Entry | None:
    """Find the server itself among its wrappers and children: the oldest that has such a socket."""
    links = {listener.link for listener in listening}
    for entry in sorted(members, key=lambda entry: (entry.born, entry.pid)):
        with contextlib.suppress(OSError):
            if not links.isdisjoint(_open_files(entry)):
                return entry
    return None


def _open_files(entry: Entry) -> Iterator[str]:
    folder = f"/proc/{entry.pid}/fd"
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(f"{folder}/{name}")


def may_hold(entry: Entry, listener: Listener) -> bool:
    """Where its files are hidden, as root's are in a container, the user has to match."""
    try:
        return listener.link in _open_files(entry)
    except PermissionError:
        with contextlib.suppress(OSError):
            return f"Uid:\t{listener.uid}\t" in Path(f"/proc/{entry.pid}/status").read_text(
                "latin1"
            )
    except OSError:
        pass
    return False
