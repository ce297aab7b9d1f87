"""SSH through Fabric, with host keys verified."""

import base64
import contextlib
import logging
import shlex
import socket
from collections.abc import Sequence

import fabric
import paramiko

from orchestrator.config.cluster import Ssh
from orchestrator.transport.base import UnreachableError
from orchestrator.transport.openssh import Destination, key_name, known_keys, resolve

CONNECT_SECONDS = 15

# Paramiko logs a traceback for each failure that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _UnknownHostKeyError(paramiko.SSHException):
    pass


class _OnlyKnownKeys(paramiko.MissingHostKeyPolicy):
    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        raise _UnknownHostKeyError


class SshTransport:
    def __init__(self, settings: Ssh) -> None:
        self._settings = settings

    def open(self, host: str, argv: Sequence[str]) -> "SshChannel":
        destination = resolve(host, self._settings)
        connection = _connection(destination)
        try:
            connection.open()
            return SshChannel(connection, argv)
        except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
            connection.client.close()
            raise _explained(host, destination, error) from None


class SshChannel:
    def __init__(self, connection: fabric.Connection, argv: Sequence[str]) -> None:
        self._connection = connection
        transport = connection.transport
        transport.set_keepalive(30)
        if isinstance(transport.sock, socket.socket):
            # Without this, each small request waits 40 ms for a delayed ACK.
            transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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


def _connection(destination: Destination) -> fabric.Connection:
    connection = fabric.Connection(
        destination.hostname,
        user=destination.user,
        port=destination.port,
        gateway=destination.proxy_command,
        config=fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True),
        connect_timeout=CONNECT_SECONDS,
        connect_kwargs={"key_filename": destination.identity_files, "look_for_keys": False},
    )
    # Fabric's default is to accept any host key.
    connection.client.set_missing_host_key_policy(_OnlyKnownKeys())
    name = key_name(destination.hostname, destination.port)
    for kind, text in known_keys(destination):
        with contextlib.suppress(paramiko.pkey.UnknownKeyType, paramiko.SSHException, ValueError):
            key = paramiko.PKey.from_type_string(kind, base64.b64decode(text))
            connection.client.get_host_keys().add(name, kind, key)
    return connection


def _explained(host: str, destination: Destination, error: Exception) -> UnreachableError:
    login = f"{destination.login} true"
    if isinstance(error, paramiko.BadHostKeyException):
        forget = ["ssh-keygen", "-R", destination.key_name, "-f", destination.known_hosts[0]]
        return UnreachableError.of(
            "host-key-changed",
            f"{host}: its host key has changed, to {error.key.fingerprint}, so orch did not log in",
            f"If the node was reinstalled, run: {shlex.join(forget)} && {login}",
        )
    if isinstance(error, _UnknownHostKeyError):
        return UnreachableError.of(
            "host-key-unknown",
            f"{host}: its host key is not known, so orch did not log in",
            f"Check the fingerprint and accept it: {login}",
        )
    if isinstance(error, paramiko.SSHException | ValueError) and "banner" not in str(error):
        return UnreachableError.of(
            "ssh-login",
            f"{host}: cannot log in as {destination.user}: {error}",
            f"Check that this works with no prompt (ssh-add loads a locked key): {login}",
        )
    return UnreachableError.of(
        "unreachable",
        f"{host}: cannot connect over SSH: {getattr(error, 'strerror', None) or error}",
        f"Check that this works: {login}",
    )
