"""What a node has, and what it can reach."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import ipaddress
import os
import re
import socket
import struct
from pathlib import Path
from typing import Any

from orchestrator.node.agent.commands import Json, RefusedError, at_once

SIOCGIFADDR, SIOCGIFNETMASK = 0x8915, 0x891B


def facts() -> Json:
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


def connects(address: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(3)
        return probe.connect_ex((address, port)) == 0


def knock(address: str, port: int) -> str:
    """Why the address cannot be reached. A refusal is an answer, so nothing need be listening."""
    try:
        socket.create_connection((address, port), timeout=3).close()
    except ConnectionRefusedError:
        pass
    except OSError as error:
        return error.strerror or "timed out"
    return ""


def unreached(peers: dict[str, list[Any]]) -> Json:
    """Each peer is an address and ports. Gives the reason for those that answer on no port."""

    def why(address: str, *ports: int) -> str:
        reason = knock(address, ports[0])
        return why(address, *ports[1:]) if reason and ports[1:] else reason

    reasons = at_once({name: functools.partial(why, *peer) for name, peer in peers.items()})
    return {name: reason for name, reason in reasons.items() if reason}


def fetch(url: str, timeout: float, headers: Json, body: str | None, method: str = "") -> Json:
    import http.client

    authority, _, path = url.partition("//")[2].partition("/")
    try:
        with contextlib.closing(http.client.HTTPConnection(authority, timeout=timeout)) as server:
            server.request(method or ("GET" if body is None else "POST"), f"/{path}", body, headers)
            response = server.getresponse()
            return {"status": response.status, "text": response.read().decode(errors="replace")}
    except (OSError, ValueError, http.client.HTTPException) as error:
        return {"failure": str(error) or repr(error)}


def interface_of(address: str) -> str | None:
    """The interface that has this address or, failing that, another of its network."""
    wanted, networks = ipaddress.ip_address(address), {}
    for _, name in socket.if_nameindex():
        with contextlib.suppress(RefusedError):
            networks[name] = interface_address(name)
    near = [name for name, found in networks.items() if wanted in found.network]
    return max(near, key=lambda name: networks[name].ip == wanted, default=None)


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
