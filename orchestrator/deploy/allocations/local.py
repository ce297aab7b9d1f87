"""Every host is this machine. Other transports use its channel for their own clients."""

import contextlib
import os
import select
import socket
import subprocess
from collections.abc import Mapping, Sequence

from orchestrator.deploy.allocations.base import Transport, UnreachableError

EXIT_SECONDS = 2


class LocalTransport(Transport):
    def open(self, host: str, argv: Sequence[str]) -> "LocalChannel":
        return local_channel(host, argv)


def local_channel(
    host: str, argv: Sequence[str], env: Mapping[str, str] = os.environ
) -> "LocalChannel":
    try:
        return LocalChannel(argv, env)
    except OSError as error:
        message = f"{host}: cannot run {argv[0]}: {error.strerror}"
        raise UnreachableError.of("unreachable", message, "Install it, or check PATH.") from None


class LocalChannel:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str] = os.environ) -> None:
        self._socket, theirs = socket.socketpair()
        # How the user logged in to this machine must not pass for the address of a host.
        env = {name: value for name, value in env.items() if name != "SSH_CONNECTION"}
        # The output is a pipe, because srun reads a byte from its stderr if that is a socket.
        with theirs:
            # In a session of its own, so that it is still there to clean up after Ctrl-C.
            self._process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,
            )

    def send(self, data: bytes, timeout: float) -> None:
        self._socket.settimeout(timeout)
        self._socket.sendall(data)

    def receive(self, timeout: float) -> bytes:
        assert self._process.stdout
        (waiting := select.poll()).register(self._process.stdout, select.POLLIN)
        if not waiting.poll(timeout * 1000):
            raise TimeoutError
        return os.read(self._process.stdout.fileno(), 1 << 18)

    def close(self) -> None:
        # The end of its input lets srun or ssh end the command at the far end, too.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._socket.shutdown(socket.SHUT_WR)
            self._process.wait(EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._socket.close()
