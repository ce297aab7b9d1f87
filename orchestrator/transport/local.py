"""Every host is this machine."""

import os
import socket
import subprocess
from collections.abc import Sequence

from orchestrator.transport.base import UnreachableError


class LocalTransport:
    def open(self, host: str, argv: Sequence[str]) -> "LocalChannel":
        try:
            return LocalChannel(argv)
        except OSError as error:
            message = f"{host}: cannot run {argv[0]}: {error.strerror}"
            remedy = "Set agent_python in the cluster file."
            raise UnreachableError.of("unreachable", message, remedy) from None


class LocalChannel:
    def __init__(self, argv: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        # How the user logged in to this machine must not pass for the address of a host.
        env = {name: value for name, value in os.environ.items() if name != "SSH_CONNECTION"}
        with theirs:
            end = theirs.fileno()
            # In a session of its own, so that it is still there to clean up after Ctrl-C.
            self._process = subprocess.Popen(
                argv, stdin=end, stdout=end, stderr=end, env=env, start_new_session=True
            )

    def send(self, data: bytes, timeout: float) -> None:
        self._socket.settimeout(timeout)
        self._socket.sendall(data)

    def receive(self, timeout: float) -> bytes:
        self._socket.settimeout(timeout)
        return self._socket.recv(1 << 18)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
