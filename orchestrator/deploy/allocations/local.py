"""The allocation in which every host is this machine, and the channel to a local command.

Other allocations use that channel for their client programs, such as srun and ssh.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from orchestrator.deploy.allocations.base import Allocation, Channel, UnreachableError

EXIT_SECONDS = 2  # how long a command gets to exit after its input ends, before it is killed


class LocalAllocation(Allocation):
    """Hosts that are all this machine, usually under different loopback addresses."""

    is_this_machine = True
    agent_python = sys.executable

    def open(self, host: str, argv: Sequence[str]) -> Channel:
        return open_local_channel(host, argv)


def open_local_channel(
    host: str, argv: Sequence[str], env: Mapping[str, str] = os.environ
) -> Channel:
    """Start a command on this machine. `host` is only named in the error if that fails."""
    try:
        return LocalChannel(argv, env)
    except OSError as error:
        message = f"{host}: cannot run {argv[0]}: {error.strerror}"
        raise UnreachableError.of("unreachable", message, "Install it, or check PATH.") from None


class LocalChannel:
    """A channel to a command that runs as a child of this process."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str] = os.environ) -> None:
        self._socket, child_socket = socket.socketpair()
        # The agent would take the address by which the user logged in here for its host's.
        env = {name: value for name, value in env.items() if name != "SSH_CONNECTION"}
        with child_socket:
            self._process = subprocess.Popen(
                argv,
                stdin=child_socket.fileno(),
                # The output is a pipe, because srun reads a byte from a stderr that is a socket.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                # Ctrl-C must not reach the command, which is still needed to clean up.
                start_new_session=True,
            )

    def send(self, data: bytes, timeout: float) -> None:
        self._socket.settimeout(timeout)
        self._socket.sendall(data)

    def receive(self, timeout: float) -> bytes:
        assert self._process.stdout
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        if not poller.poll(timeout * 1000):
            raise TimeoutError
        return os.read(self._process.stdout.fileno(), 1 << 18)

    def close(self) -> None:
        # Ending the input first lets srun or ssh end the command on the remote host too.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._socket.shutdown(socket.SHUT_WR)
            self._process.wait(EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._socket.close()
