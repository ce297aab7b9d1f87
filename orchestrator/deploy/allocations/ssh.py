"""The allocation of hosts that are reached over SSH, with their host keys verified.

Fabric makes the connection where it can. The OpenSSH client takes over for what Fabric cannot do:
jump hosts, certificates, Kerberos and hardware keys.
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

from orchestrator.deploy.allocations import openssh
from orchestrator.deploy.allocations.base import Allocation, Channel, UnreachableError
from orchestrator.deploy.allocations.local import open_local_channel
from orchestrator.deploy.allocations.openssh import Destination
from orchestrator.spec.account import has_account

CONNECT_SECONDS = 15
SILENCE_MS = 6000  # A connection is dropped once the host has acknowledged nothing for this long.
LOGIN_SECONDS = 90
PROMPT_SECONDS = 0.25  # A login script that is silent for this long may be waiting for input.

# The two ends exchange a line before the command runs, so that a login script which reads its
# stdin cannot consume any of the command's input.
_GREETING = "orch-logged-in"
_AFTER_LOGIN = f'echo {_GREETING}; until [ "$l" = {_GREETING} ]; do read l || exit; done; exec "$@"'

# ssh prints this if a jump host or a proxy closed the connection before the target had answered.
_PROXY_ENDED = re.compile(r"(kex|ssh)_exchange_identification|closed by UNKNOWN port")
_REFUSED = re.compile("Host key verification failed|Permission denied|connect to host|resolve host")

# Without a handler, Paramiko prints a traceback for each failure that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class SshAllocation(Allocation):
    """The hosts that the cluster file lists, reached over SSH."""

    def open(self, host: str, argv: Sequence[str]) -> Channel:
        channel = self._log_in(host, ["sh", "-c", _AFTER_LOGIN, "sh", *argv])
        try:
            _wait_for_login_scripts(host, channel)
        except BaseException:
            channel.close()
            raise
        return channel

    def _log_in(self, host: str, argv: Sequence[str]) -> Channel:
        """Start a command on the host through Fabric or, if Fabric cannot log in, through ssh."""
        destination = openssh.resolve(host, self.cluster.ssh)
        failure = None
        if destination.is_direct:
            connection = _fabric_connection(destination)
            try:
                connection.open()
                return SshChannel(connection, argv)
            except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
                connection.client.close()
                failure = error
        if isinstance(failure, OSError):
            raise _login_error(host, destination, str(failure.strerror or failure))
        if not has_account():
            raise openssh.no_account_error(host, f"cannot log in as {destination.user} ({failure})")
        has_bad_key = isinstance(failure, paramiko.BadHostKeyException)
        strict = has_bad_key or bool(self.cluster.ssh.known_hosts)
        command = openssh.batch_command(destination, strict=strict)
        if output := openssh.try_login(command):
            proxy_error = self._proxy_error(host, destination, output)
            raise proxy_error or _login_error(host, destination, output)
        return open_local_channel(host, [*command, shlex.join(argv)])

    def _proxy_error(
        self, host: str, destination: Destination, output: str
    ) -> UnreachableError | None:
        """Return an error that blames a jump host or a proxy, or None if neither is at fault.

        `output` is from ssh's failed login. ssh prints a jump host's refusal as if it were the
        target's, so each jump host is tried by itself.
        """
        if destination.is_direct or not _PROXY_ENDED.search(output):
            return None
        for jump in openssh.jump_hosts(destination, self.cluster.ssh):
            jump_output = openssh.try_login(openssh.batch_command(jump, strict=False))
            # A jump host that only forwards refuses to run any command, which is no fault.
            if _REFUSED.search(jump_output):
                return _login_error(f"{host}'s jump host {jump.login[-1]}", jump, jump_output)
        lines = [line for line in output.splitlines()[-4:] if not _PROXY_ENDED.search(line)]
        message = f"{host}: its jump host or proxy did not get through: {' '.join(lines) or output}"
        remedy = f"Check that this works: {shlex.join([*destination.login, 'true'])}"
        return UnreachableError.of("unreachable", message, remedy)


class SshChannel:
    """A channel to a command that runs over an open Fabric connection."""

    def __init__(self, connection: fabric.Connection, argv: Sequence[str]) -> None:
        self._connection = connection
        transport = connection.transport
        transport.set_keepalive(2)
        if isinstance(transport.sock, socket.socket):
            # Without this, each small request waits 40 ms for a delayed ACK.
            transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # With the keep-alives, this ends a silent connection, whichever call is waiting on it.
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
    """Wait until the host's login scripts have ended, and answer their prompts with empty lines."""
    output = b""
    deadline = time.monotonic() + LOGIN_SECONDS
    reason = f"its login scripts did not end in {LOGIN_SECONDS} s"
    try:
        while time.monotonic() < deadline:
            if f"{_GREETING}\n".encode() in output:
                channel.send(f"\n{_GREETING}\n".encode(), CONNECT_SECONDS)
                return
            try:
                data = channel.receive(PROMPT_SECONDS)
            except TimeoutError:
                channel.send(b"\n" * 64, CONNECT_SECONDS)
                continue
            if not data:
                reason = "the login ended before it ran a command"
                break
            output = output[-1000:] + data
    except OSError as error:
        reason = f"the connection failed ({error})"
    if last_output := output.decode(errors="replace").strip()[-500:]:
        reason += f": {last_output}"
    remedy = (
        "Make the host's login scripts, such as ~/.bashrc, return at once for a shell that is "
        "not interactive."
    )
    raise UnreachableError.of("unreachable", f"{host}: {reason}", remedy)


def _fabric_connection(destination: Destination) -> fabric.Connection:
    """Return an unopened connection that accepts only the host keys that OpenSSH trusts."""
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
    name = openssh.known_hosts_name(destination.hostname, destination.port)
    for key_type, key_text in openssh.trusted_keys(destination):
        with contextlib.suppress(paramiko.pkey.UnknownKeyType, paramiko.SSHException, ValueError):
            key = paramiko.PKey.from_type_string(key_type, base64.b64decode(key_text))
            connection.client.get_host_keys().add(name, key_type, key)
    return connection


def _login_error(host: str, destination: Destination, output: str) -> UnreachableError:
    """Turn the output of a failed SSH login into an error that says what to do about it."""
    login = shlex.join([*destination.login, "true"])
    last_line = output.splitlines()[-1]
    if "IDENTIFICATION HAS CHANGED" in output:
        forget = ["ssh-keygen", "-R", destination.key_name, "-f", destination.known_hosts[0]]
        code, message = "host-key-changed", "its host key has changed, so orch did not log in"
        remedy = f"If the node was reinstalled, run: {shlex.join(forget)} && {login}"
    elif "Host key verification failed" in output:
        code, message = "host-key-unknown", "its host key is not known, so orch did not log in"
        remedy = f"Check the fingerprint and accept it: {login}"
    elif "Permission denied" in output:
        code, message = "ssh-login", f"cannot log in as {destination.user}: {last_line}"
        remedy = f"Check that this works with no prompt (ssh-add loads a locked key): {login}"
    else:
        code, message = "unreachable", f"cannot connect over SSH: {last_line}"
        remedy = f"Check that this works: {login}"
    return UnreachableError.of(code, f"{host}: {message}", remedy)
