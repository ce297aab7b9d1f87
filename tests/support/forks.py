"""Runs `orch` in a fork of a process that has done its imports, which are most of a short command.

Each command still has a process of its own, and enters by the real `main`.
"""

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# `cli` reads the terminal's settings and the time as it is imported, so each fork imports it anew.
_PACKAGES = ("api", "campaign", "bench", "deploy", "results")
_LIBRARIES = ("typer", "rich.table", "rich.live", "numpy.random", "tokenizers")
_CLONE_NEWNET = 0x40000000


class Forks:
    """It runs one command at a time."""

    def __init__(self):
        self._server = None

    def run(self, argv, cwd, env, timeout, network_of=None, merge=False):
        """Returns the exit code, stdout and stderr.

        `network_of` is a pid. With `merge`, both streams go to one file, in the order of writing.
        """
        self._server = self._server or subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        with tempfile.TemporaryDirectory() as folder:
            outputs = [f"{folder}/out", f"{folder}/out" if merge else f"{folder}/err"]
            request = [argv, str(cwd), env, outputs, network_of]
            self._server.stdin.write(json.dumps(request).encode() + b"\n")
            pid, has_ended = int(self._server.stdout.readline()), False
            try:
                has_ended = select.select([self._server.stdout], [], [], timeout)[0]
            finally:
                if not has_ended:
                    os.kill(pid, signal.SIGKILL)
                code = int(self._server.stdout.readline())
            out, err = (Path(path).read_text() for path in outputs)
        assert has_ended, f"{argv} did not end in {timeout} s\n{err}\n{out}"
        return code, out, err

    def close(self):
        if self._server:
            self._server.communicate()


def _import_ahead():
    for name in _LIBRARIES:
        importlib.import_module(name)
    for name in _PACKAGES:
        package = importlib.import_module(f"orchestrator.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()


def _serve():
    for line in sys.stdin:
        if not (pid := os.fork()):
            return _become_orch(*json.loads(line))
        os.write(1, b"%d\n" % pid)
        os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return None


def _become_orch(argv, cwd, env, outputs, network_of):
    from orchestrator.__main__ import main

    for number, path in enumerate([os.devnull, *outputs]):
        with open(path, "a" if number else "r") as file:
            os.dup2(file.fileno(), number)
    if network_of:
        with open(f"/proc/{network_of}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    main()


if __name__ == "__main__":
    _import_ahead()
    _serve()
