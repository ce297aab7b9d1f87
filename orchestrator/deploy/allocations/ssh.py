"""SSH through Fabric, with host keys verified.

What Fabric cannot do, the OpenSSH client does: jump hosts, certificates, Kerberos, hardware keys.
"""

import base64
import contextlib
import logging
import re
import shlex
import socket
import time
from collections.abc import Sequence

import fabric
import paramiko

from orchestrator.deploy.allocations.base import Channel, Transport, UnreachableError
from orchestrator.deploy.allocations.local import local_channel
from orchestrator.deploy.allocations.openssh import (
    Destination,
    jump_hosts,
    key_name,
    known_keys,
    no_account,
    refusal,
    resolve,
    unattended,
)
from orchestrator.spec.account import has_account
from orchestrator.spec.schema.cluster import Ssh

CONNECT_SECONDS = 15
SILENCE_MS = 6000
LOGIN_SECONDS = 90
PROMPT_SECONDS = 0.25  # a login script that is silent for this long may be waiting for input

# The two ends exchange a line before the command runs, so that a login script which reads its
# input cannot take any of the command's.
_GREETING = "orch-logged-in"
_AFTER_LOGIN = f'echo {_GREETING}; until [ "$l" = {_GREETING} ]; do read l || exit; done; exec "$@"'

# ssh says this if the way to a host closed before the host itself had answered.
_PROXY_ENDED = re.compile(r"(kex|ssh)_exchange_identification|closed by UNKNOWN port")
_REFUSED = re.compile("Host key verification failed|Permission denied|connect to host|resolve host")

# Paramiko logs a traceback for each failure that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class SshTransport(Transport):
    def __init__(self, settings: Ssh) -> None:
        self._settings = settings

    def open(self, host: str, argv: Sequence[str]) -> Channel:
        channel = self._log_in(host, ["sh", "-c", _AFTER_LOGIN, "sh", *argv])
        try:
            _wait_for_login_scripts(host, channel)
        except BaseException:
            channel.close()
            raise
        return channel

    def _log_in(self, host: str, argv: Sequence[str]) -> Channel:
        destination, failure = resolve(host, self._settings), None
        if destination.is_direct:
            connection = _connection(destination)
            try:
                connection.open()
                return SshChannel(connection, argv)
            except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
                connection.client.close()
                failure = error
        if isinstance(failure, OSError):
            raise _explained(host, destination, str(failure.strerror or failure))
        if not has_account():
            raise no_account(host, f"cannot log in as {destination.user} ({failure})")
        strict = isinstance(failure, paramiko.BadHostKeyException) or bool(
            self._settings.known_hosts
        )
        command = unattended(destination, strict=strict)
        if said := refusal(command):
            raise self._on_the_way(host, destination, said) or _explained(host, destination, said)
        return local_channel(host, [*command, shlex.join(argv)])

    def _on_the_way(
        self, host: str, destination: Destination, said: str
    ) -> UnreachableError | None:
        """ssh prints a jump host's refusal as if it were the target's."""
        if destination.is_direct or not _PROXY_ENDED.search(said):
            return None
        for jump in jump_hosts(destination, self._settings):
            # A jump host that only forwards refuses any command, which is no fault.
            if _REFUSED.search(own := refusal(unattended(jump, strict=False))):
                return _explained(f"{host}'s jump host {jump.login[-1]}", jump, own)
        why = " ".join(x for x in said.splitlines()[-4:] if not _PROXY_ENDED.search(x)) or said
        message = f"{host}: its jump host or proxy did not get through: {why}"
        remedy = f"Check that this works: {shlex.join([*destination.login, 'true'])}"
        return UnreachableError.of("unreachable", message, remedy)


class SshChannel:
    def __init__(self, connection: fabric.Connection, argv: Sequence[str]) -> None:
        self._connection = connection
        transport = connection.transport
        transport.set_keepalive(2)
        if isinstance(transport.sock, socket.socket):
            # Without this, each small request waits 40 ms for a delayed ACK.
            transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # With the keep-alives, this ends a link that has gone silent, whatever call is waiting.
            transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_MS)
        self._channel: paramiko.Channel = transport.open_session(timeout=CONNECT_SECONDS)
        self._channel.set_combine_stderr(True)
        self._channel.exec_command(shlex.join(argv))

    def send(self, data: bytes, timeout: float) -> None:
        self._channel.settimeout(timeout)
        try:
            self._channel.sendall(data)
        except (paramiko.SSHException, EOFError) as error:
            raise OSError("the connection was lost") from error

    def receive(self, timeout: float) -> bytes:
        self._channel.settimeout(timeout)
        return self._channel.recv(1 << 18)

    def close(self) -> None:
        with contextlib.suppress(paramiko.SSHException, OSError, EOFError):
            self._connection.client.close()


def _wait_for_login_scripts(host: str, channel: Channel) -> None:
    printed, deadline = b"", time.monotonic() + LOGIN_SECONDS
    reason = f"its login scripts did not end in {LOGIN_SECONDS} s"
    try:
        while time.monotonic() < deadline:
            if f"{_GREETING}\n".encode() in printed:
                return channel.send(f"\n{_GREETING}\n".encode(), CONNECT_SECONDS)
            try:
                if not (data := channel.receive(PROMPT_SECONDS)):
                    reason = "the login ended before it ran a command"
                    break
                printed = printed[-1000:] + data
            except TimeoutError:
                channel.send(b"\n" * 64, CONNECT_SECONDS)
    except OSError as error:
        reason = f"the connection failed ({error})"
    said = printed.decode(errors="replace").strip()[-500:]
    raise UnreachableError.of(
        "unreachable",
        f"{host}: {reason}" + (f": {said}" if said else ""),
        "Have its login scripts return at once for a shell that is not interactive.",
    )


def _connection(destination: Destination) -> fabric.Connection:
    connection = fabric.Connection(
        destination.hostname,
        user=destination.user,
        port=destination.port,
        config=fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True),
        connect_timeout=CONNECT_SECONDS,
        connect_kwargs={"key_filename": destination.identity_files, "look_for_keys": False},
    )
    # Fabric's default is to accept any host key.
    connection.client.set_missing_host_key_policy(paramiko.RejectPolicy())
    name = key_name(destination.hostname, destination.port)
    for kind, text in known_keys(destination):
        with contextlib.suppress(paramiko.pkey.UnknownKeyType, paramiko.SSHException, ValueError):
            key = paramiko.PKey.from_type_string(kind, base64.b64decode(text))
            connection.client.get_host_keys().add(name, kind, key)
    return connection


def _explained(host: str, destination: Destination, said: str) -> UnreachableError:
    login, last = shlex.join([*destination.login, "true"]), said.splitlines()[-1]
    if "IDENTIFICATION HAS CHANGED" in said:
        forget = ["ssh-keygen", "-R", destination.key_name, "-f", destination.known_hosts[0]]
        code, message = "host-key-changed", "its host key has changed, so orch did not log in"
        remedy = f"If the node was reinstalled, run: {shlex.join(forget)} && {login}"
    elif "Host key verification failed" in said:
        code, message = "host-key-unknown", "its host key is not known, so orch did not log in"
        remedy = f"Check the fingerprint and accept it: {login}"
    elif "Permission denied" in said:
        code, message = "ssh-login", f"cannot log in as {destination.user}: {last}"
        remedy = f"Check that this works with no prompt (ssh-add loads a locked key): {login}"
    else:
        code, message = "unreachable", f"cannot connect over SSH: {last}"
        remedy = f"Check that this works: {login}"
    return UnreachableError.of(code, f"{host}: {message}", remedy)
